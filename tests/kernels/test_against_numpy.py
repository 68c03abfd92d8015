"""Each native kernel against its definition in float64 NumPy. It needs no torch, and is quick.

So it is what runs on other versions of JAX, with other compilers, and under the sanitizers.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import jnd
import jnd.nn.functional as F
from jnd import nn


def windows(x, size, stride=1, padding=0, fill=0.0):
    x = np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * 2, constant_values=fill)
    return sliding_window_view(x, (size, size), (2, 3))[:, :, ::stride, ::stride]


def convolved(x, w, stride, groups=1):
    seen = windows(x, w.shape[2], stride, 1)
    seen, w = seen.reshape(len(x), groups, -1, *seen.shape[2:]), w.reshape(groups, -1, *w.shape[1:])
    return np.concatenate(np.einsum("ngchwij,gocij->gnohw", seen, w, optimize=True), 1)


def normed(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def attended(q, k, v):
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    powers = np.exp(q @ k.mT / np.sqrt(q.shape[3])) * np.tri(q.shape[2], k.shape[2])
    return powers / powers.sum(3, keepdims=True) @ v


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def lstm(x, w_input, w_hidden):
    h = c = np.zeros((x.shape[1], w_hidden.shape[1]))
    outputs = []
    for row in x:
        i, f, g, o = np.split(row @ w_input.T + h @ w_hidden.T, 4, 1)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        outputs.append(h := sigmoid(o) * np.tanh(c))
    return np.stack(outputs)


def our_lstm(x, *weights):
    blank = jax.eval_shape(lambda: nn.LSTM(7, 19, bias=False, key=jax.random.key(0)))
    return jax.tree.unflatten(jax.tree.structure(blank), weights)(x)[0]


def rotated(x):
    a, b, kept = np.split(x, [19, 38], 3)
    turned = (a + 1j * b) * np.exp(1j * np.arange(x.shape[2])[:, None] * SPEEDS)
    return np.concatenate([turned.real, turned.imag, kept], 3)


def doubled(x):
    for axis in (2, 3):
        n = x.shape[axis]
        at = np.arange(2 * n) / 2 - 0.25
        x = np.apply_along_axis(lambda line, n=n, at=at: np.interp(at, range(n), line), axis, x)
    return x


def cached(q, k, v):
    cache = nn.KVCache(2, 2, 40, 24).write(k, v, np.arange(21))
    return cache.attend(q[:, :, -1:], np.array([20]))


SPEEDS, IMAGES = np.linspace(1, 0.01, 19, dtype="f"), (2, 6, 13, 19)
WIDTHS = [(0, 0), (1, 0), (2, 15), (20, 3)]
BAGS = np.arange(33).reshape(3, 11) ** 2 % 7
HEADS = [(2, 4, 21, 24), (2, 2, 21, 24), (2, 2, 21, 24)]
# Ours, NumPy's, and the shapes of the operands. No size is a multiple of a vector's.
CASES = {
    "linear": (F.linear, lambda x, w, b: x @ w.T + b, (37, 67), (53, 67), (53,)),
    "one row": (F.linear, lambda x, w: x @ w.T, (1, 131), (45, 131)),
    "batches": (jnd.matmul, np.matmul, (3, 14, 9), (3, 9, 29)),
    "convolution": (
        lambda x, w: F.conv2d(x, w, None, 2, 1),
        lambda x, w: convolved(x, w, 2),
        IMAGES,
        (7, 6, 3, 3),
    ),
    "winograd": (
        lambda x, w: F.conv2d(x, w, None, 1, 1),
        lambda x, w: convolved(x, w, 1),
        (2, 33, 17, 18),
        (35, 33, 3, 3),
    ),
    "depthwise": (
        lambda x, w: F.conv2d(x, w, None, 1, 1, 1, 6),
        lambda x, w: convolved(x, w, 1, 6),
        IMAGES,
        (6, 1, 3, 3),
    ),
    "max pool": (
        lambda x: F.max_pool2d(x, 3, 2, 1),
        lambda x: windows(x, 3, 2, 1, -np.inf).max((4, 5)),
        IMAGES,
    ),
    "mean pool": (
        lambda x: F.avg_pool2d(x, 3, 2, 1),
        lambda x: windows(x, 3, 2, 1).mean((4, 5)),
        IMAGES,
    ),
    "layer norm": (
        lambda x, w: F.layer_norm(x, 19, w),
        lambda x, w: normed(x, 3) * w,
        IMAGES,
        (19,),
    ),
    "instance norm": (F.instance_norm, lambda x: normed(x, (2, 3)), IMAGES),
    "attention": (
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True),
        attended,
        *HEADS,
    ),
    "cache": (cached, lambda *qkv: attended(*qkv)[:, :, -1:], *HEADS),
    "rotary": (lambda x: F.rotary_embedding(x, np.arange(5), SPEEDS), rotated, (2, 3, 5, 41)),
    "lstm": (our_lstm, lstm, (5, 3, 7), (76, 7), (76, 19)),
    "resize": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), doubled, IMAGES),
    "silu": (F.silu, lambda x: x * sigmoid(x), IMAGES),
    "border": (
        lambda x: jnd.pad(x, WIDTHS, mode="wrap"),
        lambda x: np.pad(x, WIDTHS, "wrap"),
        IMAGES,
    ),
    "bags": (lambda x: F.embedding_bag(BAGS, x), lambda x: x[BAGS].mean(1), (7, 21)),
    "distances": (
        F.pdist,
        lambda x: np.linalg.norm(x[:, None] - x, axis=2)[np.triu_indices(len(x), 1)],
        (71, 19),
    ),
    "sort and sum": (lambda x: jnd.sort(x).cumsum(-1), lambda x: np.sort(x).cumsum(-1), (3, 45)),
}


@pytest.mark.parametrize("form", ["native"], indirect=True)
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(form, name):
    ours, theirs, *shapes = CASES[name]
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, "f") / 2 for shape in shapes]
    want = theirs(*map(np.float64, arrays))
    cotangent = rng.standard_normal(want.shape, "f")

    def both(cotangent, *arrays):
        y, pull_back = jax.vjp(lambda *each: jnp.asarray(ours(*each)), *arrays)
        return y, pull_back(cotangent)

    lowered = jax.jit(both).lower(cotangent, *arrays)
    assert "@jnd_kernel" in lowered.as_text()
    got, grads = lowered.compile()(cotangent, *arrays)
    np.testing.assert_allclose(got, want, atol=1e-4 * np.abs(want).max())
    for i, grad in enumerate(grads):
        step = 1e-7 * rng.standard_normal(grad.shape)
        moved = theirs(*(np.float64(x) + (step if i == j else 0) for j, x in enumerate(arrays)))
        terms = np.asarray(grad) * step
        change = ((moved - want) * cotangent).sum()
        np.testing.assert_allclose(terms.sum(), change, atol=1e-3 * np.linalg.norm(terms))
