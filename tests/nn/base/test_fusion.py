"""Under `jit`, a layer's products take in the steps that follow them, and give the same."""

import re

import jax
import numpy as np
import pytest

import jnd
import jnd.nn.functional as F
from jnd import io, nn
from tests.kernels.conftest import form  # noqa: F401
from tests.support.reference import assert_close, randn, torch

KEY, IMAGES, ROWS = jnd.random.key(0), randn(2, 32, 18, 18), randn(2, 9, 32)
ACTIVATIONS = {
    **{name: (name,) for name in ("relu", "relu6", "silu", "gelu", "hardswish")},
    "gelu_tanh": ("gelu", "tanh"),
    "leaky_relu": ("leaky_relu", 0.2),
}


pytestmark = [
    pytest.mark.usefixtures("form"),
    pytest.mark.parametrize("form", ["native"], indirect=True),
]


class Of(nn.Layer):
    """A function of `nn.functional`, the input and some arrays, as a user's layer."""

    def __init__(self, f, *arrays):
        self.f, self.arrays = f, arrays

    def __call__(self, x):
        return self.f(F, x, *self.arrays)


def compiled(f, *args):
    """The result, and what each native call has taken in."""
    lowered = jax.jit(lambda *args: f(*args)).lower(*args)
    calls = []
    for settings in re.findall(r"@jnd_kernel.*", lowered.as_text()):
        arrays = re.search(r'arrays = "(.*?)"', settings)[1].split()
        taken = [name for name in ("bias", "scale", "mean", "gate", "residual") if name in arrays]
        calls.append(" ".join(taken + re.findall(r'activation = "(?!none)(\w+)', settings)))
    return lowered.compile()(*args), calls


def check(f, x, arrays, wanted):
    want = f(torch.nn.functional, *map(torch.tensor, [x, *arrays]))
    got, calls = compiled(lambda model, x: model(x), Of(f, *arrays), jnd.array(x))
    assert sorted(calls) == sorted(wanted)
    for ours, theirs in zip(got, want, strict=True):
        assert_close(ours, theirs, 1e-3)


def activated(f, name, x):
    function, *settings = ACTIVATIONS[name]
    return f.gelu(x, approximate="tanh") if "tanh" in name else getattr(f, function)(x, *settings)


@pytest.mark.parametrize(
    "name, conv, groups, size",
    [(name, "conv2d", 1, 3) for name in ACTIVATIONS]
    + [
        (name, *each)
        for name in ("relu6", "silu")
        for each in [("conv2d", 1, 1), ("conv2d", 32, 3), ("conv_transpose2d", 2, 3)]
    ],
)
def test_a_block_of_convolution(name, conv, groups, size):
    def block(f, x, weight, bias, mean, var, scale, shift):
        y = getattr(f, conv)(x, weight, bias, padding=size // 2, groups=groups)
        return [activated(f, name, x + f.batch_norm(y, mean, var, scale, shift))]

    vectors = [randn(32, seed=seed) for seed in range(5)]
    vectors[2] = vectors[2] ** 2 + 0.5
    filters = randn(32, 32 // groups, size, size) / 8
    check(block, IMAGES, [filters, *vectors], [f"bias mean residual {name}"])


NORMS = {
    "batch": lambda f, x, *affine: jax.tree.leaves(f.batch_norm(x, None, None, *affine, True))[0],
    "group": lambda f, x, *affine: f.group_norm(x, 3, *affine),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("norm, has_residual", [("batch", True), ("group", False)])
def test_a_norm_keeps_its_epilogue_under_a_gradient(norm, has_residual, name):
    def block(f, x, scale, shift, residual):
        y = NORMS[norm](f, x, scale, shift)
        return activated(
            f, name, (jnd.asarray(y) if f is F else y) + residual if has_residual else y
        )

    # The first channel comes out as exactly 0, which is at a kink. A row is two pieces long.
    x, residual, dy = (randn(2, 6, 37, 31, seed=seed) for seed in range(3))
    scale, shift = 3 * randn(6), randn(6, seed=1)
    scale[0] = shift[0] = residual[:, 0] = 0
    theirs = [torch.tensor(each, requires_grad=True) for each in (50 + x, scale, shift, residual)]
    want = block(torch.nn.functional, *theirs)
    wanted = torch.autograd.grad(want, theirs, torch.tensor(dy), materialize_grads=True)

    def both(*arrays):
        y, pull = jax.vjp(lambda x, *own: nn.train(Of(block, *own), x)[0].data, *arrays)
        return y, *pull(dy)

    got, calls = compiled(both, 50 + x, scale, shift, residual)
    assert [call.split()[-1] for call in calls] == [name, name]
    for ours, each in zip(got, [want, *wanted], strict=True):
        assert_close(ours, each, 1e-3)


def test_running_statistics_wait_for_a_norm_that_is_joined_with_a_later_residual():
    def block(n, model, x, *ctx):
        return n.ReLU()(model[0](x, *ctx) + model[1](2 * x + 1, *ctx))

    class Both(nn.Layer):
        def __init__(self):
            self.norms, self.filters = [nn.BatchNorm2d(32) for _ in range(2)], jnd.ones((1, 1, 1))

        def __call__(self, x, ctx):
            return block(nn, self.norms, x * self.filters, ctx)

    theirs = [torch.nn.BatchNorm2d(32) for _ in range(2)]
    want = block(torch.nn, theirs, torch.tensor(IMAGES))
    (got, model), calls = compiled(nn.train, Both(), IMAGES)
    assert sorted(calls) == ["bias mean", "bias mean residual relu"]
    assert_close(got, want, 1e-4)
    for ours, each in zip(model.norms, theirs, strict=True):
        assert_close(ours.running_var, each.running_var)


def test_a_residual_that_needs_the_statistics_stays_apart():
    def block(f, x):
        y, mean, _ = f.batch_norm(x, jnd.zeros(32), jnd.ones(32), training=True, momentum=1.0)
        return f.relu(y + x * mean.reshape(32, 1, 1))

    x = torch.tensor(IMAGES)
    y = torch.nn.functional.batch_norm(x, None, None, training=True)
    got, calls = compiled(lambda model, x: model(x), Of(block), jnd.array(IMAGES))
    assert calls == ["bias mean"]
    assert_close(got, (y + x * x.mean((0, 2, 3)).reshape(32, 1, 1)).relu(), 1e-4)


W, B = randn(32, 32) / 6, randn(32)
PATTERNS = {
    "gated": (
        lambda f, x, w, b: f.silu(f.linear(x, w)) * f.linear(x, 2 * w, b) + x,
        ["gate residual silu", "bias"],
    ),
    "own bias": (lambda f, x, w, b: f.gelu(x @ w + b), ["bias gelu"]),
    "layer scale": (lambda f, x, w, b: x + f.linear(x, w, b) * (b + 1), ["bias scale residual"]),
    "reshaped": (
        lambda f, x, w, b: f.relu(f.linear(x.reshape(18, 32), w).reshape(2, 9, 32) + x),
        ["residual relu"],
    ),
    "two sums": (lambda f, x, w, b: f.relu(f.linear(x, w) + x) + x.sin(), ["residual relu"]),
    "norm": (lambda f, x, w, b: f.layer_norm(y := x + x.sin(), [32], b, b) * y, ["bias residual"]),
    "unbatched": (lambda f, x, w, b: f.relu(f.conv1d(x[0].T, w[..., None], b)), ["bias relu"]),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_pattern(name):
    f, calls = PATTERNS[name]
    check(lambda *args: [f(*args)], ROWS, [W, B], calls)


def test_what_only_looks_like_a_pattern_is_left_alone():
    def odd(f, x, w):
        relu = (lambda x: x + 1) if f is not F else jnd.op(lambda x: x + 1)
        shared, twice = f.linear(x, w), f.linear(x + 1, w)
        return [
            f.relu(shared),
            shared,
            twice + twice,
            f.linear(x + 2, w) + x[:1],
            relu(f.linear(x + 3, w)),
            f.hardtanh(f.linear(x + 4, w)),
        ]

    check(odd, ROWS, [W], [""] * 5)


class Block(nn.Layer):
    def __init__(self):
        self.linear, self.calls = nn.Linear(32, 32, key=KEY), nn.buffer(0)

    def __call__(self, x, ctx=None):
        if ctx is not None and ctx.stateful:
            ctx.update(self, calls=self.calls + 1)
        return self.features(x)

    def features(self, x):
        return x + F.gelu(self.linear(x))


@pytest.mark.parametrize(
    "way",
    [
        lambda block, x: block.features(x),
        lambda block, x: nn.run(block, x),
        lambda block, x: nn.Scan([block])(x),
        lambda block, x: nn.run(nn.Scan([block]), x),
        lambda block, x: nn.Remat(block)(x),
        lambda block, x: nn.freeze(block)(x),
        lambda block, x: block(x.astype("bfloat16")),
    ],
)
def test_every_way_of_running_a_layer(way):
    got, calls = compiled(way, Block(), ROWS)
    assert calls == ["bias residual gelu"]
    for a, b in zip(*map(jax.tree.leaves, (got, way(Block(), ROWS))), strict=True):
        np.testing.assert_allclose(
            np.float32(a), np.float32(b), atol=5e-2 if a.itemsize == 2 else 1e-4
        )


def test_transforms_take_the_steps_apart():
    def both(block, x):
        return jax.grad(lambda x: block(x).sum())(x), jax.vmap(block)(x)

    jax.tree.map(assert_close, jax.jit(both)(Block(), ROWS), both(Block(), ROWS))


def test_a_custom_derivative_does_not_stop_it():
    def f(f, x, weight):
        return jax.nn.relu(x.data), f.silu(f.linear(x, weight))

    model = Of(f, randn(16, 32))
    assert compiled(lambda model, x: model(x), model, jnd.array(ROWS))[1] == ["silu"]


def test_a_layer_may_keep_values_and_return_anything():
    kept = []

    class Impure(nn.Layer):
        def __call__(self, x, notes, way):
            (kept if way == "global" else notes).append(2 * x if way != "plain" else "seen")
            return {"z": x, "a": None, "m": ["text", x + 1]}

    def f(x, way):
        notes = []
        result = Impure()(x, notes, way)
        assert list(result) == ["z", "a", "m"] and result["m"][0] == "text"
        assert len(notes) == (way != "global")
        return result["m"][1] + {"global": kept, "given": notes, "plain": [2 * x]}[way][-1]

    for way in ("global", "given", "plain"):
        assert jax.jit(f, static_argnums=1)(1.0, way) == 4


@pytest.mark.parametrize("name", ["model.pt2", "traced.pt"])
def test_a_loaded_model(name, tmp_path):
    n = torch.nn
    theirs = n.Sequential(
        n.Conv2d(32, 32, 3), n.BatchNorm2d(32), n.ReLU6(), n.Linear(16, 16), n.GELU()
    )
    x, path = torch.tensor(IMAGES), tmp_path / name
    if name == "model.pt2":
        torch.export.save(torch.export.export(theirs.eval(), (x,)), path)
    else:
        torch.jit.trace(theirs.eval(), x).save(path)
    got, calls = compiled(lambda model: model(IMAGES), io.load_model(path))
    assert calls == ["bias mean relu6", "bias gelu"]
    assert_close(got, theirs(x), 1e-3)
