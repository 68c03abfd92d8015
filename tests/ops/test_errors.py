"""A bad argument is reported with the op, the argument and its value."""

import re

import numpy as np
import pytest

import jnd
from jnd import image, linalg, random

X = jnd.zeros((2, 3))
N = jnd.zeros(3, jnd.int32)
IMAGE = jnd.zeros((3, 8, 8))
KEY = random.key(0)

CASES = [
    (lambda: jnd.array("abc"), TypeError, "array: ... str 'abc'"),
    (lambda: jnd.array([300], jnd.uint8), OverflowError, "array: 300 ... uint8"),
    (lambda: jnd.array([1], "flaot32"), TypeError, "array: dtype='flaot32'"),
    (lambda: jnd.zeros((2, -1)), ValueError, "zeros: ... shape=(2, -1)"),
    (lambda: jnd.zeros(2, 3), TypeError, "zeros: dtype=3"),
    (lambda: jnd.iota(300, jnd.uint8), OverflowError, "iota: 299"),
    (lambda: jnd.arange(0, 5, 0), ValueError, "arange: ... step=0"),
    (lambda: jnd.linspace(0, 1, -1), ValueError, "linspace: ... num=-1"),
    (
        lambda: jnd.frombuffer(bytes(7), jnd.float32, (2,)),
        ValueError,
        "frombuffer: data has 7 ... shape=(2,)",
    ),
    (lambda: X + jnd.zeros(2), ValueError, "add: ... (2, 3) ... (2,)"),
    (lambda: N + N.astype(jnd.uint32), TypeError, "add: int32 and uint32"),
    (lambda: N**-1, ValueError, "pow: ... x2=-1"),
    (lambda: X @ X, ValueError, "matmul: axis -1 of shape (2, 3)"),
    (lambda: jnd.contract(X, X, 0, 2), ValueError, "contract: axis_b=2"),
    (lambda: X.reshape(4, -1), ValueError, "reshape: ... shape=(4, -1)"),
    (lambda: X.permute(0, 0), ValueError, "permute: axes=(0, 0)"),
    (lambda: X.expand(4, 3), ValueError, "expand: ... shape=(4, 3)"),
    (lambda: X.squeeze(0), ValueError, "squeeze: axis=0"),
    (lambda: X.squeeze_to(0), ValueError, "squeeze_to: ... rank=0"),
    (lambda: X.shrink(None, (2, 2)), ValueError, "shrink: ranges has (2, 2)"),
    (lambda: X.shrink((0, 1)), ValueError, "shrink: ranges=((0, 1),)"),
    (lambda: X.pad((0, 0), (-1, 0)), ValueError, "pad: ... widths=((0, 0), (-1, 0))"),
    (lambda: N.pad((1, 1), value=0.5), TypeError, "pad: value ... int32"),
    (lambda: X.dilate(-1), ValueError, "dilate: ... n=-1"),
    (lambda: X.tile((-1,)), ValueError, "tile: ... repetitions=(-1,)"),
    (lambda: jnd.concat([X, N]), ValueError, "concat: ... [(2, 3), (3,)]"),
    (lambda: X.sum(2), IndexError, "sum: axis=2"),
    (lambda: X.argmax(2), ValueError, "argmax: axis=2"),
    (lambda: X[:0].max(), ValueError, "max: ... (0, 3)"),
    (lambda: X.sum_masked((True,)), ValueError, "sum_masked: mask=(True,)"),
    (lambda: X.topk(4), ValueError, "topk: k=4"),
    (lambda: X.item(), ValueError, "item: ... (2, 3)"),
    (lambda: X[0.5], TypeError, "an index ... float32"),
    (lambda: X.at[0].set([1.0, 2.0]), ValueError, "at[].set: ... broadcasting"),
    (lambda: X.take([6]), IndexError, "take: indices 6"),
    (lambda: X.copy_into(X, (0, 1)), ValueError, "copy_into: ... start=(0, 1)"),
    (lambda: X.copy_into(N[None], (0, 0)), TypeError, "copy_into: dst is float32 and src is int32"),
    (lambda: X.gelu("fast"), ValueError, "gelu: ... approximate='fast'"),
    (lambda: X.celu(0), ValueError, "celu: ... alpha=0"),
    (lambda: X.hardtanh(2, 1), ValueError, "hardtanh: ... min_val=2"),
    (lambda: X.softshrink(-1), ValueError, "softshrink: ... lambd=-1"),
    (lambda: X.rrelu(training=True), ValueError, "rrelu: ... key=None"),
    (lambda: N.softmax(0), TypeError, "softmax: input ... int32"),
    (lambda: linalg.inv(X), ValueError, "inv: x ... (2, 3)"),
    (lambda: linalg.matrix_norm(X, ord=3), ValueError, "matrix_norm: ... ord=3"),
    (lambda: jnd.fft.fft(X, norm="unit"), ValueError, "fft: ... norm='unit'"),
    (lambda: jnd.Masked(X, [True, False]), ValueError, "Masked: mask of shape (2,)"),
    (lambda: jnd.exp(jnd.Masked(X, False)), TypeError, "exp: ... filled"),
    (lambda: jnd.sum(np.ma.array([1.0])), TypeError, "sum: ... jnd.Masked"),
    (lambda: random.bernoulli(KEY, 1.5, 2), ValueError, "bernoulli: ... p=1.5"),
    (lambda: random.randint(KEY, 2, 5, 5), ValueError, "randint: ... minval=5"),
    (lambda: random.randint(KEY, 2, 0, 300, jnd.uint8), OverflowError, "randint: ... maxval=300"),
    (lambda: random.uniform(KEY, 2, minval=2), ValueError, "uniform: ... minval=2"),
    (lambda: random.normal(KEY, 2, jnd.int32), TypeError, "normal: ... dtype=int32"),
    (
        lambda: random.categorical(KEY, X - jnd.inf),
        ValueError,
        "categorical: log_probs ... axis=-1",
    ),
    (lambda: random.orthonormal(KEY, 3), ValueError, "orthonormal: ... shape=3"),
    (lambda: image.resize(X, 4), ValueError, "resize: x must have rank 3 or 4"),
    (lambda: image.resize(IMAGE, (0, 4)), ValueError, "resize: ... size=(0, 4)"),
    (lambda: image.resize(IMAGE, 4, "cubic"), ValueError, "resize: ... filter='cubic'"),
    (lambda: image.center_crop(IMAGE, 9), ValueError, "center_crop: size=9"),
    (lambda: image.normalize(IMAGE, 0, 0), ValueError, "normalize: ... std=0"),
    (
        lambda: image.imagenet_normalize(IMAGE.T),
        ValueError,
        "imagenet_normalize: ... channels come last",
    ),
    (
        lambda: image.imagenet_normalize(IMAGE.astype(jnd.uint8)),
        TypeError,
        "imagenet_normalize: ... / 255",
    ),
    (lambda: image.random_flip(KEY, IMAGE, 2), ValueError, "random_flip: ... p=2"),
]


@pytest.mark.parametrize(("call", "error", "message"), CASES, ids=[case[2] for case in CASES])
def test_message(call, error, message):
    with pytest.raises(error, match="^" + ".*".join(map(re.escape, message.split(" ... ")))):
        call()
