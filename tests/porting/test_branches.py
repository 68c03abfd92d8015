"""An input that takes another branch than the example gets torch's result, or an error."""

import jax
import numpy as np
import pytest

import jnd
from jnd import nn, porting
from tests.porting.modules import Net
from tests.support.reference import assert_close, randn, torch

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ON_SIZES = {
    "each": lambda m, x: (x if x.size(0) == 1 else x - x.mean(0)) * (2 if x.size(1) > 1 else 3),
    "both": lambda m, x: -x if x.shape[:2] == (1, 1) else x,
    "squeezed": lambda m, x: (y := x.sum(2).squeeze()) * y.dim(),
}


@pytest.mark.parametrize("name", ON_SIZES)
def test_a_size_of_one(name):
    module = Net(ON_SIZES[name])
    model = porting.from_torch(module, torch.zeros(1, 4, 3))
    for shape in [(1, 1, 3), (1, 5, 3), (3, 1, 3), (2, 2, 3)]:
        assert_close(model(randn(*shape)), module(torch.tensor(randn(*shape))))


@pytest.mark.parametrize("scale", [1, 2])
def test_a_branch_in_a_library_is_exported_only_if_it_changes_the_result(scale):
    scope = {"__name__": "transformers.models.new", "scale": scale}
    module = Net(eval("lambda m, x: x * scale if x.size(0) == 1 else x + 0", scope))
    model = porting.from_torch(module, torch.ones(2, 3))
    assert_close(model(randn(1, 3)), module(torch.tensor(randn(1, 3))))
    assert len(model._program.for_ones[0]) == scale - 1


def test_in_training_too():
    module = Net(lambda m, x: x * 2 if m.training and x.size(0) < 2 else x)
    model = porting.from_torch(module, torch.ones(3, 3))
    assert [nn.train(model, jnd.ones((n, 3)))[0].max().item() for n in (1, 2)] == [2, 1]


def test_sizes_for_which_there_is_no_code_are_refused():
    def function(m, x):
        assert x.size(1) != 1
        return x if x.size(0) else x.new_ones(())

    model = porting.from_torch(Net(function), torch.ones(2, 3))
    assert model(jnd.ones((1, 2))).shape == (1, 2)
    for shape, least in [((0, 3), 1), ((2, 1), 2)]:
        with pytest.raises(ValueError, match=f"at least {least}"):
            model(jnd.ones(shape))


def test_another_dtype():
    module, x = Net(lambda m, x: x / 255 if x.dtype == torch.uint8 else x.float()), np.uint8([9, 4])
    with pytest.raises(TypeError, match="dtype int32, but was exported as uint8"):
        porting.from_torch(module, x)(np.int32(x))
    with pytest.raises(TypeError, match="dtype uint8, but was exported as int64"):
        porting.from_torch(module, np.int64(x))(x)

    module, x = Net(lambda m, x: m.fc(x.float() * (9 if x.dtype == torch.half else 1))), randn(2, 3)
    model = porting.from_torch(module, x * 0)
    with pytest.raises(TypeError, match="something else for an input of dtype float16"):
        jax.jit(model)(np.float16(x))
    assert_close(model(jnd.array(x, jnd.bfloat16)).astype(float), module(torch.tensor(x)), 0.02)
