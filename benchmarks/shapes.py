"""Every family of op against eager torch, on seeded random shapes and on extreme ones."""

import argparse
import math
import types

import jax
import numpy as np
import torch

import jnd
import jnd.nn.functional as F
from benchmarks.measure import interleaved
from jnd.nn.functional._recurrent import CellWeights, recurrence


def torch_recurrence(kind, x, *weights):
    start = x.new_zeros(1, x.shape[1], weights[1].shape[1])
    state = (start, start) if kind == "lstm" else start
    return getattr(torch, kind)(x, state, weights, True, 1, 0.0, True, False, False)[0]


OURS = types.SimpleNamespace(
    F=F, xp=jnd, recurrence=lambda kind, x, *w: recurrence(kind, x, None, [CellWeights(*w)])[0]
)
THEIRS = types.SimpleNamespace(F=torch.nn.functional, xp=torch, recurrence=torch_recurrence)


class Ints(tuple):
    """A limit, and the shape of an array of integers below it."""


def functional(name, *args, **kwargs):
    """A case. A tuple in a list stands for an array of that shape, and comes first."""
    arrays, *settings = args
    title = f"{name} {' '.join(map(str, [*arrays, *settings]))} {kwargs or ''}"
    return title, lambda lib, *xs: getattr(lib.F, name)(*xs, *settings, **kwargs), arrays


def written(title, f, *arrays):
    return f"{title} {' '.join(map(str, arrays))}", f, arrays


def recurrent(kind, steps, batch, inputs, hidden):
    gates = hidden * (4 if kind == "lstm" else 3)
    shapes = (steps, batch, inputs), (gates, inputs), (gates, hidden), (gates,), (gates,)
    return f"{kind} {shapes[0]} to {hidden}", lambda lib, *xs: lib.recurrence(kind, *xs), shapes


def attention(batch, heads, groups, queries, keys, width, causal=False):
    shapes = [(batch, heads, queries, width), *[(batch, groups, keys, width)] * 2]
    return functional("scaled_dot_product_attention", shapes, is_causal=causal, enable_gqa=True)


def drawn(rng):
    """One random case of each family that has many shapes."""

    def pick(*options):
        return int(rng.choice(options))

    batch, side = pick(1, 3, 8, 20), pick(7, 15, 24, 40, 66)
    inputs, outputs = (pick(3, 12, 24, 48, 80, 160, 300) for _ in range(2))
    size, stride, x = pick(1, 3, 3, 5), pick(1, 1, 2), (batch, inputs, side, side)
    yield functional("conv2d", [x, (outputs, inputs, size, size), (outputs,)], stride, size // 2)
    yield functional(
        "conv2d", [x, (inputs, 1, size + 2, size + 2)], None, stride, size // 2, 1, inputs
    )
    yield functional("conv_transpose2d", [x, (inputs, outputs // 3, size + 1, size + 1)], None, 2)
    yield functional(
        "conv1d", [(batch, inputs, side**2), (outputs, inputs, 2 * size + 1)], None, stride
    )
    yield functional(("max_pool2d", "avg_pool2d")[pick(0, 1)], [x], pick(2, 3, 5), stride)
    yield functional("group_norm", [x], 3 if inputs % 3 == 0 else 4)
    yield functional(
        "interpolate", [x], pick(11, 50, 90), mode=("nearest", "bilinear", "bicubic")[pick(0, 1, 2)]
    )
    rows, width, wider = pick(1, 7, 50, 300, 2000), pick(40, 300, 1000), pick(10, 500, 3000)
    yield functional("linear", [(rows, width), (wider, width), (wider,)])
    yield functional("layer_norm", [(rows + 200, wider)], (wider,))
    length = pick(20, 77, 200, 600)
    yield attention(batch, 6, pick(2, 6), length, length, pick(16, 40, 64), pick(0, 1) == 1)
    yield recurrent(("lstm", "gru")[pick(0, 1)], pick(20, 100), batch, outputs, pick(32, 100, 400))


IMAGES, MATRIX = (8, 32, 64, 64), (2000, 1000)
EXTREME = [
    *(functional(name, [(8, 64, 6000)], 6000) for name in ("avg_pool1d", "max_pool1d")),
    *(functional(name, [(4, 32, 8000)], 400, 160) for name in ("avg_pool1d", "max_pool1d")),
    *(functional(name, [IMAGES], 64) for name in ("avg_pool2d", "max_pool2d")),
    functional("max_pool2d", [(2, 64, 40, 40)], 13, 1, 6),
    functional("max_pool2d", [IMAGES], 2, return_indices=True),
    functional("max_pool3d", [(2, 16, 32, 32, 32)], 2),
    functional("lp_pool2d", [IMAGES], 2, 2),
    *(
        functional(f"adaptive_{name}_pool2d", [IMAGES], n)
        for name in ("avg", "max")
        for n in (1, 7)
    ),
    functional("conv2d", [(2, 64, 14, 14), (64, 1, 14, 14)], groups=64),
    functional("conv2d", [(2, 96, 32, 32), (96, 1, 31, 31)], padding=15, groups=96),
    functional("conv1d", [(1, 16, 5000), (16, 1, 4000)], groups=16),
    functional("conv1d", [(2, 1, 64_000), (201, 1, 400)], stride=160),
    functional("conv2d", [(1, 3, 512, 512), (3, 3, 3, 3)]),
    functional("conv2d", [(64, 512, 1, 1), (512, 512, 3, 3)], padding=1),
    functional("conv2d", [(4, 3, 224, 224), (768, 3, 32, 32)], stride=32),
    functional("conv3d", [(1, 16, 24, 24, 24), (16, 16, 5, 5, 5)]),
    attention(1, 32, 4, 1, 8192, 128),
    attention(8, 8, 8, 1, 1024, 64),
    attention(1, 4, 4, 4096, 8, 64),
    attention(256, 4, 4, 49, 49, 32),
    attention(1, 1, 1, 2048, 2048, 64, True),
    recurrent("lstm", 200, 1, 64, 512),
    recurrent("gru", 1000, 4, 8, 16),
    functional("linear", [(1, 4096), (4096, 4096)]),
    functional("linear", [(100_000, 8), (8, 8), (8,)]),
    functional("linear", [(20_000, 512), (1, 512), (1,)]),
    functional("linear", [(8, 100_000), (16, 100_000)]),
    functional("bilinear", [(256, 64), (256, 64), (64, 64, 64)]),
    *(
        functional("grid_sample", [IMAGES, (8, 64, 64, 2)], mode, align_corners=False)
        for mode in ("nearest", "bilinear", "bicubic")
    ),
    functional("grid_sample", [(2, 3, 256, 256), (2, 256, 256, 2)], "bilinear", "border", True),
    functional("grid_sample", [(2, 8, 24, 24, 24), (2, 24, 24, 24, 3)], align_corners=False),
    functional("embedding", [Ints((30_000, 32, 256)), (30_000, 256)]),
    *(
        functional("embedding_bag", [Ints((30_000, 512, 50)), (30_000, 128)], mode=mode)
        for mode in ("sum", "max")
    ),
    functional("cross_entropy", [(512, 30_000), Ints((30_000, 512))]),
    functional("cross_entropy", [(8, 21, 128, 128), Ints((21, 8, 128, 128))]),
    functional("binary_cross_entropy_with_logits", [MATRIX, MATRIX]),
    functional("smooth_l1_loss", [MATRIX, MATRIX]),
    written(
        "ctc_loss",
        lambda lib, x, t: lib.F.ctc_loss(x.log_softmax(2), t + 1, (200,) * 16, (30,) * 16),
        (200, 16, 40),
        Ints((39, 16, 30)),
    ),
    *(
        functional(name, [MATRIX])
        for name in ("relu", "gelu", "silu", "mish", "softplus", "normalize", "glu")
    ),
    *(
        functional(name, [shape], axis)
        for name in ("softmax", "log_softmax")
        for shape, axis in [(MATRIX, 1), (MATRIX, 0), ((200_000, 10), 1)]
    ),
    written(
        "batch_norm",
        lambda lib, x: jax.tree.leaves(lib.F.batch_norm(x, None, None, training=True))[0],
        MATRIX,
    ),
    functional("instance_norm", [IMAGES]),
    functional("layer_norm", [(200_000, 6)], (6,)),
    functional("rms_norm", [MATRIX], (1000,)),
    functional("local_response_norm", [IMAGES], 5),
    functional("interpolate", [(2, 3, 512, 512)], 100, mode="bilinear", antialias=True),
    functional("interpolate", [(2, 8, 24, 24, 24)], 40, mode="trilinear"),
    *(
        functional("pad", [IMAGES], (2, 2, 2, 2), mode)
        for mode in ("constant", "reflect", "circular")
    ),
    functional("pixel_shuffle", [IMAGES], 2),
    functional("unfold", [(4, 16, 64, 64)], 3),
    functional("fold", [(4, 144, 62 * 62)], 64, 3),
    functional("cosine_similarity", [MATRIX, MATRIX]),
    functional("pdist", [(300, 64)]),
    written("matmul", lambda lib, a, b: a @ b, (1024, 49, 32), (1024, 32, 49)),
    written("matmul", lambda lib, a, b: a @ b, (50_000, 3, 3), (50_000, 3, 3)),
    written(
        "attention by hand", lambda lib, q, k: (q @ k.mT).softmax(-1) @ k, *[(256, 4, 49, 32)] * 2
    ),
    written(
        "einsum", lambda lib, a, b: lib.xp.einsum("bqhd,bkhd->bhqk", a, b), *[(8, 128, 8, 64)] * 2
    ),
    written("rfft2, irfft2", lambda lib, x: lib.xp.fft.irfft2(lib.xp.fft.rfft2(x) * 2), IMAGES),
    written("rfft", lambda lib, x: lib.xp.fft.rfft(x).imag, (4000, 400)),
    written("fft", lambda lib, x: lib.xp.fft.fft(x).real, (64, 16_384)),
    *(
        written(
            f"{name} along {axis}",
            lambda lib, x, name=name, axis=axis: getattr(x, name)(axis),
            MATRIX,
        )
        for name in ("sum", "amax", "cumsum", "logsumexp")
        for axis in (0, 1)
    ),
    written("sort", lambda lib, x: x.sort()[0] if lib is THEIRS else jnd.sort(x), (200, 1000)),
    written("topk", lambda lib, x: lib.xp.topk(x, 10)[0], (64, 30_000)),
    written("argmax", lambda lib, x: x.argmax(1) * x[:, 0], MATRIX),
    written("gather", lambda lib, x, i: x.gather(1, i), MATRIX, Ints((1000, 2000, 500))),
    written(
        "index_add",
        lambda lib, x, i, y: x.index_add(0, i, y),
        (5000, 64),
        Ints((5000, 50_000)),
        (50_000, 64),
    ),
    written("transpose", lambda lib, x: x.permute(0, 2, 3, 1).flatten() * 2, IMAGES),
    written(
        "solve",
        lambda lib, a, b: lib.xp.linalg.solve(a @ a.mT + 50 * lib.xp.eye(300), b),
        *[(300, 300)] * 2,
    ),
]


def race(f, shapes, rounds):
    """torch's seconds and jnd's, forward and then with gradients."""
    rng = np.random.default_rng(0)
    arrays = [
        rng.integers(shape[0], size=shape[1:])
        if isinstance(shape, Ints)
        else rng.standard_normal(shape, "f")
        / (math.prod(shape[1:]) ** 0.5 if i and len(shape) == 2 else 2)
        for i, shape in enumerate(shapes)
    ]
    varied = [i for i, x in enumerate(arrays) if x.dtype.kind == "f"]
    tensors = [torch.tensor(x, requires_grad=i in varied) for i, x in enumerate(arrays)]
    arrays = jax.device_put(arrays)

    def ours(*xs):
        return jax.tree.leaves(f(OURS, *map(jnd.asarray, xs)))

    def theirs():
        return jax.tree.leaves(f(THEIRS, *tensors))

    def backward(cotangent, *xs):
        y, pull = jax.vjp(lambda *xs: ours(*xs)[0], *xs)
        return y, *(grad for i, grad in enumerate(pull(cotangent)) if i in varied)

    cotangent = torch.tensor(rng.standard_normal(theirs()[0].shape, "f"))
    passes = [
        (jax.jit(ours), arrays, torch.no_grad()(theirs)),
        (
            jax.jit(backward),
            [jax.device_put(cotangent.numpy()), *arrays],
            lambda: (
                y := theirs()[0],
                *torch.autograd.grad(y, [tensors[i] for i in varied], cotangent),
            ),
        ),
    ]
    for compiled, given, eager in passes:
        forms = {"torch": eager, "jnd": lambda f=compiled, xs=given: jax.block_until_ready(f(*xs))}
        for got, want in zip(forms["jnd"](), eager(), strict=True):
            want = want.detach().numpy()
            if np.linalg.norm(got - want) > 1e-2 * np.linalg.norm(want):
                raise AssertionError("jnd and torch differ")
        yield [np.median(times) for times in interleaved(forms, rounds, 0.02).values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "words", nargs="*", help="run only the cases whose titles have one of these"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--draws", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rng, speeds = np.random.default_rng(args.seed), []
    for title, f, shapes in [*(case for _ in range(args.draws) for case in drawn(rng)), *EXTREME]:
        if args.words and not any(word in title for word in args.words):
            continue
        times = list(race(f, shapes, args.rounds))
        speeds += [theirs / ours for theirs, ours in times if max(theirs, ours) > 1e-3]
        print(
            *(f"{theirs / ours:6.2f}× {ours * 1e3:7.1f} ms" for theirs, ours in times),
            title,
            sep="  ",
            flush=True,
        )
    slow = sum(speed < 0.5 for speed in speeds)
    print(
        f"Of {len(speeds)} timings above 1 ms, {slow} are under 0.5× torch's speed. "
        f"The least is {min(speeds):.2f}×, and the median {np.median(speeds):.2f}×."
    )


if __name__ == "__main__":
    main()
