import operator

import jax
import numpy as np
import pytest

import jnd
from tests.ops.samples import SPECIAL, assert_same, awkward

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

UNARY = """abs acos acosh asin asinh atan atanh ceil conj cos cosh exp expm1 floor imag isfinite
isinf isnan log log10 log1p log2 logical_not negative positive real reciprocal round sign signbit
sin sinh sqrt square tan tanh trunc nan_to_num"""
BINARY = """add atan2 copysign divide equal floor_divide greater greater_equal hypot isclose less
less_equal logaddexp logical_and logical_or logical_xor maximum minimum multiply nextafter not_equal
pow remainder subtract"""
INTEGER = """add bitwise_and bitwise_or bitwise_xor floor_divide less maximum multiply remainder
subtract"""
OPERATORS = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift eq ne lt le gt ge"


def compare_all(names, *args):
    """Compare with NumPy, in one compiled program."""
    results = jax.jit(lambda *xs: {n: getattr(jnd, n)(*xs) for n in names.split()})(*args)
    for name, ours in results.items():
        assert_same(ours, getattr(np, name)(*args), name)


def test_unary_ops_on_special_values():
    compare_all(UNARY, SPECIAL)


def test_binary_ops_on_every_pair_of_special_values():
    compare_all(BINARY, SPECIAL[:, None], SPECIAL)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32"])
def test_integer_ops_with_zero_and_the_extremes(dtype):
    info = np.iinfo(dtype)
    values = np.array([0, 1, 2, 7, info.max, info.min, max(info.min, -1), max(info.min, -7)], dtype)
    compare_all(INTEGER, values[:, None], values)
    compare_all(
        "pow bitwise_left_shift bitwise_right_shift",
        values[:, None],
        np.array([0, 1, 3, 9, 40, 64, 65], dtype),
    )


@pytest.mark.parametrize("shapes", [((), ()), ((0, 3), (1, 3)), ((2, 1, 3), (4, 1)), ((1,), (0,))])
def test_broadcasting(shapes):
    compare_all("add maximum less", *(awkward(shape, "float32") for shape in shapes))


@pytest.mark.parametrize("name", OPERATORS.split())
def test_operators_take_anything_on_either_side(name):
    f, a, b = getattr(operator, name), np.int32([5, 2, 3]), np.int32([2, 2, 1])
    for other in (b, b.tolist(), 2, np.int32(2)):
        assert_same(f(jnd.array(a), other), f(a, other))
        assert_same(f(other, jnd.array(a)), f(other, a))


def test_unary_operators_and_foreign_operands():
    x = jnd.array([1, -2])
    assert [y.tolist() for y in (-x, +x, abs(x), ~x)] == [[-1, 2], [1, -2], [1, 2], [-2, 1]]
    assert operator.eq(x, None) is False
    with pytest.raises(TypeError, match="unsupported operand"):
        x + object()


@pytest.mark.parametrize("dtype", [jnd.uint8, jnd.int16, jnd.bfloat16, jnd.float16])
def test_a_python_scalar_keeps_the_dtype(dtype):
    x = jnd.ones(2, dtype)
    assert {(x + 200).dtype, (2 * x).dtype, (x**2).dtype, jnd.scale(x, 2, 1).dtype} == {dtype}


def test_a_python_int_is_never_wrapped():
    pixels = jnd.array([0, 44, 255], jnd.uint8)
    assert (pixels < 300).tolist() == (pixels > -1).tolist() == [True] * 3
    assert (pixels == 300).tolist() == jnd.isin(pixels, 300).tolist() == [False] * 3
    assert (pixels / 256).tolist() == [0, 44 / 256, 255 / 256]
    assert jnd.clip(pixels, -5, 300).tolist() == [0, 44, 255]
    assert jnd.searchsorted(pixels, 300).item() == 3
    assert not jnd.array_equal(pixels[1], 300)
    assert (jnd.array([2**32 - 1], jnd.uint32) & 0xFFFF0000).tolist() == [0xFFFF0000]
    assert (jnd.ones(1) * 2**40).tolist() == [2**40]
    for wrapping in (
        lambda: pixels + 300,
        lambda: -1 * pixels,
        lambda: jnd.where(True, pixels, -1),
    ):
        with pytest.raises(OverflowError, match="does not fit in uint8"):
            wrapping()


def test_a_float_made_from_integers_is_not_narrowed_later():
    assert (jnd.arange(3) * 0.5 + jnd.ones(3, jnd.bfloat16)).dtype == jnd.float32


def test_negative_powers_of_integers_are_torchs():
    assert (jnd.array([1, -1, -1, 2]) ** jnd.array([-3, -3, -2, -1])).tolist() == [1, -1, 1, 0]


@pytest.mark.parametrize("name", ["abs", "sign", "square", "sqrt", "floor", "erf", "rsqrt"])
def test_slopes_at_kinks(name):
    from tests.support.reference import same_as_torch, torch

    same_as_torch(getattr(jnd, name), getattr(torch, name), np.float32([0, 1, -1, 4]))


@pytest.mark.parametrize(
    "name", ["pow", "maximum", "minimum", "atan2", "hypot", "copysign", "clip", "logaddexp"]
)
def test_slopes_at_ties_and_zeros(name):
    from tests.support.reference import same_as_torch, torch

    a, b = np.meshgrid(np.float32([0, 1, 2]), np.float32([0, 1, 2]))
    same_as_torch(getattr(jnd, name), getattr(torch, name), a, b)


def test_clip_keeps_nan_from_any_argument():
    x, low, high = SPECIAL[:, None, None], SPECIAL[:, None], SPECIAL
    assert_same(jnd.clip(x, low, high), np.clip(x, low, high))


def test_zip_with_applies_a_scalar_function():
    y = jnd.zip_with(lambda p, q: jax.lax.cond(p > q, lambda: p, lambda: -q), [[1], [5]], [2, 3])
    assert y.tolist() == [[-2, -3], [5, 5]]
