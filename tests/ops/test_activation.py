import jax
import numpy as np
import pytest

import jnd
from jnd._ops import activation
from tests.ops.samples import SPECIAL, awkward
from tests.support.reference import assert_close, randn, same_as_torch, torch

F = torch.nn.functional
KINKS = np.float32([0, -0.0, 0.5, -0.5, 1, -1, 3, -3, 6, 20, 21, 0.1, -2.7, 100, -100, 1e4, -1e4])
PLAIN = """celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu
relu6 rrelu selu sigmoid silu softplus softshrink softsign tanh tanhshrink"""
CASES = [(name, {}) for name in PLAIN.split()] + [
    ("celu", {"alpha": 0.5}),
    ("elu", {"alpha": 2.0}),
    ("gelu", {"approximate": "tanh"}),
    ("hardshrink", {"lambd": 1.0}),
    ("hardtanh", {"min_val": 0.5, "max_val": 3}),
    ("leaky_relu", {"negative_slope": -0.3}),
    ("softplus", {"beta": 2, "threshold": 1}),
    ("softshrink", {"lambd": 0}),
    ("threshold", {"threshold": 0.5, "value": -7}),
]


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_values_and_slopes_at_kinks_and_far_out(name, options):
    same_as_torch(getattr(activation, name), getattr(F, name), KINKS, **options)


def test_nan_and_infinity():
    results = jax.jit(lambda x: [getattr(activation, n)(x, **kw) for n, kw in CASES])(SPECIAL)
    for (name, options), ours in zip(CASES, results, strict=True):
        # In float64: torch's vectorised float32 gelu turns infinity into NaN.
        assert_close(ours, getattr(F, name)(torch.tensor(SPECIAL).double(), **options), what=name)


@pytest.mark.parametrize("dtype", [jnd.bfloat16, jnd.float16])
def test_half_precision_keeps_its_dtype(dtype):
    x = jnd.ones((0, 2), dtype)
    for name, options in [*CASES, ("softmax", {"dim": 1}), ("prelu", {"weight": jnd.ones(2)})]:
        y = jax.eval_shape(lambda x: getattr(activation, name)(x, **options), x)  # noqa: B023
        assert (y.shape, y.dtype) == (x.shape, dtype), name


@pytest.mark.parametrize("name", ["softmax", "softmin", "log_softmax"])
@pytest.mark.parametrize(("shape", "dim"), [((), 0), ((6, 3), -1), ((2, 0), 1), ((2, 3, 2), None)])
@pytest.mark.filterwarnings("ignore:Implicit dimension")
def test_softmax(name, shape, dim):
    same_as_torch(getattr(activation, name), getattr(F, name), awkward(shape, "float32"), dim)


def test_the_softmax_methods_take_either_name_for_the_axis():
    x = randn(2, 3, 4)
    for ours, dim in [({}, -1), ({"axis": 1}, 1), ({"dim": 0}, 0)]:
        assert_close(jnd.array(x).log_softmax(**ours), torch.tensor(x).log_softmax(dim))


def test_prelu_and_glu():
    same_as_torch(activation.prelu, F.prelu, np.round(randn(2, 3, 4)), randn(3))
    same_as_torch(activation.glu, F.glu, randn(4, 3), dim=0)


def test_integers():
    x = np.int32([-2, 0, 9])
    for name in ("relu", "relu6", "hardtanh", "sigmoid"):
        same_as_torch(getattr(activation, name), getattr(F, name), x)


def test_rrelu_draws_its_slopes_evenly():
    y = activation.rrelu(jnd.full(20000, -1.0), 0.2, 0.6, True, key=jnd.random.key(0))
    np.testing.assert_allclose(np.quantile(-y, [0, 0.25, 0.5, 1]), [0.2, 0.3, 0.4, 0.6], atol=0.01)
