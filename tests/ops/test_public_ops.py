"""Every public op works under `jit` and `vmap`, and leaves its input unchanged."""

import inspect
import operator
import pickle

import jax
import numpy as np
import pytest

import jnd
from tests.ops import everyday
from tests.support.transforms import check_transforms

rng = np.random.default_rng(0)
X, Y = rng.uniform(0.1, 0.9, (2, 2, 3)).astype(np.float32)
V = np.float32([0.2, 0.5, 0.7])
N = np.int32([[1, 0, 2], [2, 2, 1]])
ONE = np.array(1, np.int32)
SQUARE = np.float32([[4, 1, 0], [1, 3, 1], [0, 1, 2]])
IMAGE = rng.random((3, 5, 4), np.float32)
KEY = jax.random.key(0)

ARGUMENTS = {
    """abs acos acosh all any argmax argmin argsort array asarray asin asinh atan atanh ceil conj
    copy cos cosh count_nonzero diff empty_like erf exp expand_dims expm1 flatten flip floor imag
    is_valid isfinite isinf isnan kernel_rot log log10 log1p log2 logical_not logsumexp
    matrix_transpose max mean min nan_to_num negative ones_like positive prod real reciprocal round
    rsqrt sign signbit sin sinh sort sqrt square squeeze std sum tan tanh transpose tril triu trunc
    unstack var zeros_like""": (X,),
    """add allclose array_equal atan2 broadcast_arrays clip copysign divide equal floor_divide
    greater greater_equal hypot isclose less less_equal logaddexp logical_and logical_or logical_xor
    maximum minimum multiply nextafter not_equal outer pow remainder scale subtract tensordot vecdot
    linalg.cross linalg.tensordot linalg.vecdot random.uniform_to_bernoulli""": (X, Y),
    "bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor isin": (N, N[0]),
    "bitwise_invert": (N,),
    "cumulative_prod cumulative_sum dilate repeat squeeze_to tile topk unsqueeze": (X, 1),
    "batch_elem full_like roll take take_flat": (X, ONE),
    "matmul linalg.matmul searchsorted linalg.outer meshgrid": (V, V),
    "matvec linalg.solve": (SQUARE, V),
    "broadcast_to expand": (X, (2, 2, 3)),
    "permute permute_dims sum_masked": (X, (1, 0)),
    "concat stack": ([X, Y],),
    "pad shrink": (X, (0, 1), (1, 2)),
    "put_flat": (X, ONE, 7),
    "swap": (X, ONE, 0),
    "astype": (X, jnd.float16),
    "contract": (X, Y, 0, 0),
    "copy_into": (X, Y[:1, :2], np.int32([1, 0])),
    "einsum": ("ij,kj->ik", X, Y),
    "full": ((2, 3), V),
    "linspace": (V, 2 * V, 4),
    "moveaxis": (X, 0, 1),
    "reshape": (X, (3, 2)),
    "take_along_axis": (X, N),
    "where": (X > Y, X, Y),
    "zip_with": (operator.mul, X, Y),
    """linalg.cholesky linalg.det linalg.diagonal linalg.eig linalg.eigh linalg.eigvals
    linalg.eigvalsh linalg.inv linalg.matrix_norm linalg.matrix_rank linalg.matrix_transpose
    linalg.pinv linalg.qr linalg.slogdet linalg.svd linalg.svdvals linalg.trace
    linalg.vector_norm""": (SQUARE,),
    "fft.stft": (X, 4),
    "fft.mel_spectrogram": (X, 8, 4, 1, 2),
    "linalg.matrix_power": (SQUARE, -2),
    """fft.fft fft.fftn fft.fftshift fft.hfft fft.ifft fft.ifftn fft.ifftshift fft.ihfft fft.irfft
    fft.irfftn fft.rfft fft.rfftn""": (X,),
    "random.normal random.orthonormal random.uniform": (KEY, (3, 2)),
    "random.bernoulli random.categorical random.permutation": (KEY, X),
    "random.randint": (KEY, (4,), ONE, 9),
    "image.center_crop image.resize": (IMAGE, (3, 2)),
    "image.imagenet_normalize": (IMAGE,),
    "image.normalize": (IMAGE, V, V),
    "image.roi_align": (IMAGE[None], [[0.0, 0.5, 0, 3, 2]], 2),
    "image.random_crop": (KEY, IMAGE, 3),
    "image.random_erasing image.random_flip": (KEY, IMAGE),
    "image.color_jitter": (KEY, IMAGE, 0.4, 0.4, 0.4, 0.1),
    "image.random_affine image.random_resized_crop": (KEY, IMAGE, 3),
    "image.cutmix image.mixup": (KEY, np.stack([IMAGE, 1 - IMAGE]), np.array([0, 1]), 2),
}
CASES = {name: args for names, args in ARGUMENTS.items() for name in names.split()}
# These take no array, so there is nothing to batch.
CONSTANTS = {
    "arange": (2, 9, 3),
    "empty": (2,),
    "eye": (2,),
    "fft.fftfreq": (4,),
    "fft.rfftfreq": (4,),
    "frombuffer": (bytes(range(8)), jnd.int16),
    "iota": ((2, 3),),
    "ones": (2,),
    "zeros": (2,),
}
VALUE_SHAPED = {"nonzero", "unique_all", "unique_counts", "unique_inverse", "unique_values"}
NOT_ARRAY_OPS = """__array_namespace_info__ broadcast_shapes can_cast checked finfo from_dlpack grad
iinfo isdtype op result_type tune_cpu value_and_grad random.fold_in random.key random.split
image.nms image.show cond fori_loop scan while_loop"""


def public(name):
    return operator.attrgetter(name)(jnd)


def test_every_public_function_has_a_case_a_docstring_and_a_pickle():
    names = list(jnd.__all__)
    for module in filter(lambda name: inspect.ismodule(public(name)), jnd.__all__):
        names += [f"{module}.{name}" for name in public(module).__all__]
    functions = {name for name in names if inspect.isfunction(public(name))}
    cases = {*CASES, *CONSTANTS, *VALUE_SHAPED, *NOT_ARRAY_OPS.split(), *everyday.NAMES}
    tested = set(map(public, cases))  # A function may have several names.
    assert cases <= functions and [n for n in functions if public(n) not in tested] == []
    for f in map(public, functions):
        assert f.__doc__, f
        assert pickle.loads(pickle.dumps(f)) is f


@pytest.mark.parametrize("name", CASES)
def test_op(name):
    check_transforms(public(name), *CASES[name])


@pytest.mark.parametrize("name", CONSTANTS)
def test_constant_under_jit(name):
    def make():
        return public(name)(*CONSTANTS[name])

    np.testing.assert_array_equal(jax.jit(make)(), make(), strict=True)


@pytest.mark.parametrize("name", sorted(VALUE_SHAPED))
def test_shape_that_depends_on_values_is_refused_under_jit(name):
    with pytest.raises(TypeError, match=f"{name}: .*depends on the values"):
        jax.jit(public(name))(N)


def test_the_check_can_fail():
    with pytest.raises(AssertionError, match="jit"):
        check_transforms(lambda x: x + isinstance(x.data, jax.core.Tracer), X)
