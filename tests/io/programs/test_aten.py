"""The table of ops, through saved files. `op_samples.py` runs all of torch's samples."""

import enum

import jax
import pytest

from jnd.io._programs import aten
from tests.io.programs.saving import (
    Call,
    assert_same_gradients,
    assert_same_outputs,
    flat,
    reopen,
    run,
)
from tests.support.reference import randn, torch

F = torch.nn.functional
ops = torch.ops.aten
pack_padded_sequence = torch.nn.utils.rnn.pack_padded_sequence
pad_packed_sequence = torch.nn.utils.rnn.pad_packed_sequence


def promotion(x, i):
    return (
        *(i / 2, i * 0.5, i + True, x.half() * 1e5 * 1e-5, x.half() + x.sum(), i.byte() - 3),
        *(i // -2, i % -2, torch.div(i, -2, rounding_mode="trunc"), (i > 1) + (i > 2), i**2),
        *(torch.where(i > 1, i, 0.5), (i > 1).sum(), i.sqrt(), i.clamp(0, 2**63 - 1), 2 - i),
        torch.where(i > 1, i, 2**63 - 1).min(),
        x.masked_fill(x > 0, torch.finfo(torch.float32).min).softmax(-1),
    )


def indexing(x, i):
    y = x.clone()
    y[:, i[0], 1] += 1
    return (
        *(y, x[:, i[0], :, i[1]], x.gather(2, i[None, None]), x.index_select(3, i[0])),
        x.scatter_reduce(2, i[None, None], x, "mean", include_self=False),
        *(x.masked_scatter(x > 0, x * 2), x.unfold(2, 2, 2), x.roll(1, 2), x[..., -9::2]),
        *(F.one_hot(i, 4), x.repeat_interleave(2, 1), torch.bucketize(x, torch.arange(3.0))),
        (x.permute(0, 2, 3, 1) * 2).as_strided((2, 2), (3, 1), 1),
    )


def reductions(x, i):
    return (
        *(x.max(1), x.topk(2), x.sort(2, descending=True), x.median(2), x.cummax(1), x.cumsum(2)),
        *(x.var((1, 2), unbiased=False), x.std(), x.norm(dim=1), x.logsumexp(0), x.amin((0, 2))),
        *(i.argmax(), (i > 1).any(0), F.normalize(x), torch.cdist(x[0], x[1])),
    )


def vision(x, i):
    grid = F.affine_grid(x[:, :2, 0, :3], [2, 3, 3, 3], align_corners=False)
    pooled, places = F.max_pool2d(x, 2, return_indices=True)
    return (
        *(F.grid_sample(x, grid, align_corners=False), F.max_unpool2d(pooled, places, 2)),
        *(F.interpolate(x, scale_factor=1.7, mode="bicubic"), F.adaptive_avg_pool2d(x, 3)),
        *(F.fold(F.unfold(x, 2), 4, 2), F.pad(x, (1, 2, 0, 1), "circular")),
        *(torch.fft.irfft2(torch.fft.rfft2(x) * 2, norm="ortho"), F.rms_norm(x, [4])),
        F.scaled_dot_product_attention(x, x, x, is_causal=True),
    )


def backward_ops(x, i):
    one, window = [1, 1], ([2, 2], [2, 2], [0, 0])
    pooled, places = ops.max_pool2d_with_indices(x, *window)
    weight, scale = x[:, :, :3, :3], x[0, 0, 0]
    _, *layer = ops.native_layer_norm(x, [4], scale, scale, 0.1)
    _, *group = ops.native_group_norm(x, scale[:3], None, 2, 3, 16, 1, 0.1)
    return (
        ops.convolution_backward(
            x[:, :2], x, weight, [2], one, one, one, False, [0], 1, [True] * 3
        ),
        ops.native_layer_norm_backward(x.cos(), x, [4], *layer, scale, scale, [True] * 3),
        ops.native_group_norm_backward(x.cos(), x, *group, scale[:3], 2, 3, 16, 1, [True] * 3),
        ops.max_pool2d_with_indices_backward(pooled, x, *window, one, False, places),
        ops.avg_pool2d_backward(pooled, x, *window, False, True, None),
        ops._adaptive_avg_pool2d_backward(pooled, x),
        ops.embedding_dense_backward(x[:, :, 0], i, 4, 0, False),
    )


FAMILIES = [promotion, indexing, reductions, vision, backward_ops]


@pytest.mark.parametrize(
    ("family", "form"),
    [(family, "export") for family in FAMILIES]
    + [(family, "trace") for family in FAMILIES[:3]]  # torch cannot trace the others.
    + [pytest.param(family, "decomposed", marks=pytest.mark.slow) for family in FAMILIES],
)
def test_ops(family, form):
    args = torch.tensor(randn(2, 3, 4, 4)), torch.tensor([[0, 2, 1], [3, 1, 1]])
    module = Call(lambda *args: tuple(flat(family(*args))))
    assert_same_outputs(run(reopen(module, args, form), *args), module(*args), 1e-3)


def test_extremes_keep_a_nan_in_a_large_tensor():
    x = torch.tensor(randn(64, 512))
    x[3, 100] = torch.nan
    module = Call(lambda x: (x.max(), x.min(), x.amax(1), x.amin(0), x.norm(torch.inf, 1)))
    assert_same_outputs(run(reopen(module, (x,), "export"), x), module(x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_long_sums_in_half_precision(dtype):
    def sums(x):
        x, bins = x.to(dtype), torch.zeros(len(x), dtype=torch.int64)
        results = x.cumsum(0), x.logcumsumexp(0), (x * 100).var(), (x * 100).std(), x.nanmean()
        mean = x[:1].float().scatter_reduce(0, bins, x.float(), "mean").to(dtype)
        return tuple(y.float() for y in (*results, mean))

    x = torch.tensor(abs(randn(2000))) * 2
    assert_same_outputs(run(reopen(Call(sums), (x,), "export"), x), sums(x), 0.01)


def test_a_power_of_integers_reads_the_whole_exponent():
    args = torch.tensor([0, 1, -1, 0, 2]), torch.tensor([64, 65, 65, 128, -1])
    module = Call(lambda a, b: (a**b,))
    assert_same_outputs(run(reopen(module, args, "export"), *args), module(*args))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: torch.atan2(x, x * 2),
        lambda x: torch.copysign(x, x - 1),
        lambda x: x ** torch.zeros_like(x),
        lambda x: x.abs() + x.norm(3, 0) + x.std(0),
    ],
)
def test_slopes_at_zero_are_torchs(f):
    module, x = Call(f), torch.tensor([[0.0, 1.0], [0.0, -2.0]])
    assert_same_gradients(reopen(module, (x,), "export"), module, x)


def test_the_core_set_is_covered():
    core = set()
    for schema in torch._C._jit_get_all_schemas():
        space, name = schema.name.split("::")
        if space == "aten":
            overload = getattr(getattr(ops, name, None), schema.overload_name or "default", None)
            core |= {schema.name} if torch.Tag.core in getattr(overload, "tags", ()) else set()
    assert len(core) > 150
    assert [name for name in core if not aten.is_supported(name)] == []


class Mode(enum.Enum):
    ADD = 1
    SCALE = 2


class Language(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = torch.nn.ModuleDict({"a": torch.nn.Linear(4, 2), "b": torch.nn.Softplus()})
        self.sizes = [1, 3]
        self.mode = Mode.SCALE
        self.offset = torch.ones(4)

    def forward(self, x, limit: float | None = None):
        found: dict[str, torch.Tensor] = {}
        for name, head in self.heads.items():
            found[name + "!"] = head(x + self.offset)
        n = self.mode.value if self.mode == Mode.SCALE else 7
        while True:
            n += 1
            if n % 2 == 0:
                continue
            if n > x.size(0):
                break
        pairs = zip(self.sizes, x.split(self.sizes, 1))  # noqa: B905
        found["parts"] = torch.cat([part * size for size, part in pairs][::-1], 1)
        for i in range(3, 0, -2):
            x = x + i / n - max(x.shape) ** 0.5 + x.max().item()
        x = torch.jit.wait(torch.jit.fork(torch.neg, x))
        steps: list[int] = torch.tensor([1, 2]).tolist()
        found["x"] = x.clamp(max=float("inf") if limit is None else limit).to(x) * steps[-1]
        assert len(found) == 4, f"got {len(found)}"
        return found


@pytest.mark.parametrize("form", ["script", "frozen script"])
def test_the_language_of_torchscript(form):
    module, x = Language().eval(), torch.tensor(randn(3, 4))
    model = reopen(module, [x], form)
    assert list(model(x.numpy())) == list(module(x))
    assert_same_outputs(run(model, x), module(x))
    assert_same_outputs(jax.jit(lambda x: model(x, limit=0.5))(x.numpy()), module(x, 0.5))


class Packed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(4, 3, proj_size=2, bidirectional=True)

    def forward(self, x):
        packed = pack_padded_sequence(x, torch.tensor([3, 5]), enforce_sorted=False)
        output, (h, _) = self.lstm(packed)
        return pad_packed_sequence(output)[0], h


@pytest.mark.parametrize("form", ["trace", "script"])
def test_packed_sequences(form):
    module, x = Packed(), torch.tensor(randn(5, 2, 4))
    assert_same_outputs(run(reopen(module, [x], form), x), module(x))


def test_the_loops_of_an_export():
    from torch._higher_order_ops import map, scan, while_loop

    def loops(x):
        doubled = while_loop(lambda v: v.sum() < 50, lambda v: (v * 2,), (x.abs(),))
        sums = scan(lambda c, row: (c + row, c * row), torch.zeros(4), x)
        return doubled, sums, map(lambda row, k: row * k, x, x.sum())

    x = torch.tensor(randn(3, 4))
    assert_same_outputs(run(reopen(Call(loops), [x], "export"), x), loops(x))


def rebuilt(x):
    """Each factor has a free choice of signs, which these products do not depend on."""
    u, s, vh = torch.linalg.svd(x, full_matrices=False)
    old_u, _, v = torch.svd(x)
    q, r = torch.linalg.qr(x)
    values, vectors = torch.linalg.eigh(x[:, :3], UPLO="U")
    return s, u @ vh, old_u @ v.mT, q @ r, r.abs(), values, vectors * values[:, None] @ vectors.mT


def grouped(x):
    ends = torch.histc(x[0].flatten()[:8], 2, -9, 9).cumsum(0).int() - 1
    rows, stack = x.flatten().repeat(3)[:64].view(8, 8), x.flatten().repeat(6)[:128].view(2, 8, 8)
    by_rows = torch._grouped_mm(rows, stack, ends)[:7]
    return by_rows, torch._grouped_mm(stack, stack), torch._grouped_mm(rows, rows.t(), ends * 0 + 4)


def solved(x):
    lower = torch.linalg.cholesky_ex(x.mH @ x + torch.eye(3)).L
    halved = torch.linalg.solve_triangular(lower, x, upper=False, left=False)
    return halved, torch.cholesky_solve(x.mT, lower), lower.logdet(), torch.linalg.pinv(x, atol=1.0)


def ranked(x):
    a, b, c = x.unbind(2)
    return F.triplet_margin_loss(a, b, c, 2.0), F.margin_ranking_loss(a, b, c.sign(), 0.5)


@pytest.mark.parametrize(
    "function",
    [rebuilt, grouped, solved, ranked, lambda x: (torch.histc(x, 5), torch.histc(x * 0, 3))],
)
def test_factors_histograms_and_grouped_products(function):
    x = torch.tensor(randn(2, 4, 3))
    assert_same_outputs(run(reopen(Call(function), [x], "trace"), x), function(x))
