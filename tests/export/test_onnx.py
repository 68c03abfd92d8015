"""ONNX files: JAX's primitives against JAX itself, names, large files and mistakes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jnd
from jnd import export, nn
from tests.export.runtime import Written, assert_all_close, onnx, onnxruntime
from tests.support.reference import randn

KEY = jnd.random.key(0)
AT = np.array([[2, 0, 9], [1, 1, -1]])

# Each takes (batch, length, 4), with a length of 3 or more.
PROGRAMS = {
    "arithmetic": lambda x: [
        *(f(x / 1e4) * 1e4 for f in (jnp.expm1, jnp.log1p)),
        *(f(x) for f in (jnp.cbrt, jnp.exp2, lax.erfc, jnp.round, lax.round, jnp.isfinite)),
        *(jnp.arctan2(x, x[:, ::-1]), x % 0.7, x**-2, x**5, lax.rsqrt(x * x), x.clip(-1, 0.5)),
    ],
    "integers": lambda x: [
        f((x * 9).astype(int), 2)
        for f in (jnp.floor_divide, jnp.mod, jnp.left_shift, jnp.right_shift, jnp.bitwise_xor)
    ],
    "logic": lambda x: [jnp.where(x > 0, x < 1, x < -1), (x > 0).any(1), (x > -1).all((0, 2))],
    "shapes": lambda x: [
        x.reshape(-1, 2).T,
        x.transpose(2, 0, 1).reshape(4 * x.shape[1], -1),
        jnp.tile(x, (2, 1, 3)),
        lax.pad(x, 7.0, [(1, 0, 0), (-1, 2, 1), (0, 0, 2)]),
        *jnp.unstack(jnp.stack(jnp.split(x, 2, 2), 1), axis=3),
        x[:, 1::2] / x.shape[1],
        jnp.tril(jnp.ones((x.shape[1],) * 2)),
    ],
    "gathers": lambda x: [
        x[:, AT],
        x[:, AT[0], AT[1]],
        x.at[:, :, AT].get(mode="fill", fill_value=5),
        jnp.take_along_axis(x, x.argmax(1, keepdims=True), 1),
        jax.vmap(lambda row: lax.dynamic_slice(row, (row.argmin(0)[0], 1), (2, 2)))(x),
        lax.dynamic_slice_in_dim(x, x.argmax() % 5, 2, 2),
    ],
    "scatters": lambda x: [
        x.at[:, AT].add(1.0),
        x.at[:, AT[0], AT[1]].max(x[:, :3, 0]),
        x.at[..., 1:3].set(x[..., :2]),
        jax.vmap(lambda row: row.at[row.argmax() // 4].mul(3.0))(x),
        lax.dynamic_update_slice(x, x[:, :2, :2], (0, 1, x.argmax() % 4)),
    ],
    "orders": lambda x: [
        jnp.sort(x, 1),
        jnp.argsort(x.round(), 1, descending=True),
        *lax.top_k(x, 2),
        *lax.sort((x.round(), -x), 1, num_keys=2),
        *(f(x, 1, reverse=True) for f in (lax.cumsum, lax.cummax, lax.cumprod)),
    ],
    "products": lambda x: [
        jnp.einsum("bti,bsi->tsb", x, x),
        jnp.einsum("bti,btj->ij", x, x),
        x @ x[0, 0],
        lax.ragged_dot(x[0], randn(3, 4, 2), jnp.array([1, 0, 2])),
        lax.conv_transpose(x, randn(3, 4, 2), (2,), "SAME"),
        lax.reduce_window(x, np.inf, lax.min, (1, 2, 1), (1, 1, 1), "VALID"),
    ],
    "control": lambda x: [
        *lax.scan(lambda c, row: (c / 2 + row, c), x[0], x, reverse=True),
        lax.while_loop(lambda c: abs(c).max() < 50, lambda c: c * 2 + x, x),
        *(
            lax.switch((x > 0).sum() % 3 + i, [jnp.sin, jnp.cos, lambda y: y * x], x)
            for i in (0, 1)
        ),
    ],
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_primitives(name):
    f, x = PROGRAMS[name], randn(3, 7, 4)
    options = {"shapes": "batch, length, 4", "constraints": ["length >= 3"]}
    written = Written(lambda x: f(x.data), x[:1, :4], **options)
    assert_all_close(written(x), jax.jit(f)(x))


def test_inputs_and_outputs_have_names_and_the_examples_integers():
    table = nn.Embedding(9, 4, key=KEY, dtype="bfloat16")

    def model(ids, *, mask):
        return {"rows": table(ids) * mask[..., None], "count": mask.sum(1)}

    ids, mask = np.int64([[1, 8, 0], [3, 3, 2]]), np.int32([[1, 1, 0], [1, 1, 1]])
    written = Written(model, ids[:1], mask=mask[:1])
    assert [each.name for each in written.session.get_outputs()] == ["count", "rows"]
    assert written.session.get_inputs()[0].shape == ["batch", 3]
    rows = np.asarray(table.weight, "float32")[ids] * mask[..., None]
    assert_all_close(written(ids=ids, mask=mask), [mask.sum(1), rows])


@pytest.mark.parametrize("bits", [8, 4])
def test_quantised_weights_stay_narrow(bits):
    model = nn.Sequential(nn.Embedding(50, 72, key=KEY), nn.Linear(72, 200, key=KEY))
    small, ids = nn.quantize(model, bits=bits), np.int32([[4, 49], [0, 7]])
    written = Written(small, ids[:1])
    assert_all_close(written(ids), nn.dequantize(small)(ids), 0.02)
    assert (
        max(len(x.raw_data) for x in written.proto.graph.initializer if x.dims[:1] == [72])
        <= 72 * 25 * bits
    )


def test_large_weights_go_beside_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr("jnd.export._onnx.model._MOST_BYTES", 5000)
    model = nn.Sequential(nn.Linear(40, 30, key=KEY), nn.Linear(30, 20, key=KEY))
    export.save(path := tmp_path / "Net.ONNX", model, x := randn(2, 40))
    assert sorted(p.name for p in tmp_path.iterdir()) == ["Net.ONNX", "Net.ONNX.data"]
    assert path.stat().st_size < 2000
    onnx.checker.check_model(path, full_check=True)
    assert_all_close(onnxruntime.InferenceSession(path).run(None, {"x": x}), model(x))
    with pytest.raises(ValueError, match="ONNX Runtime"):
        export.load(path)


def test_an_op_that_onnx_lacks_is_named_with_its_layer_and_leaves_no_file(tmp_path):
    class Spectrum(nn.Layer):
        def __call__(self, x):
            return abs(jnd.fft.fft(x))

    class Factor(nn.Layer):
        def __call__(self, x):
            return jnp.linalg.cholesky(x.data)

    for layer, cause in [(Spectrum(), "complex64"), (Factor(), "cholesky")]:
        model = nn.Sequential(nn.ReLU(), nn.Sequential(layer))
        with pytest.raises(NotImplementedError, match=rf"(?=.*{cause}).*layer '1\.0' \("):
            export.save(tmp_path / "m.onnx", model, randn(2, 4, 4))
    assert not list(tmp_path.iterdir())


def test_a_model_from_torch_takes_any_batch():
    torch = pytest.importorskip("torch")
    from jnd.porting import from_torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8)
            self.block = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
            self.lstm = torch.nn.LSTM(8, 5, batch_first=True)

        def forward(self, x):
            x = torch.max_pool2d(self.norm(self.conv(x)).relu(), 2).flatten(2).mT
            y = self.lstm(self.block(x))[0]
            return y, y.argmax(-1)

    theirs, x = Net().eval(), randn(3, 3, 8, 8)
    written = Written(from_torch(theirs, torch.tensor(x[:2])), x[:2])
    assert written.ops >= {
        "Conv",
        "BatchNormalization",
        "MaxPool",
        "LayerNormalization",
        "Attention",
    }
    assert_all_close(written(x), theirs(torch.tensor(x)))
