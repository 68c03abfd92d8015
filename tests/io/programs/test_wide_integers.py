"""Integer arithmetic that passes 32 bits gives torch's answer or an error."""

import jax
import numpy as np
import pytest

import jnd
from tests.io.programs.saving import Call, reopen
from tests.support.reference import torch

SMALL, LARGE = torch.tensor([1, 2, 3]), torch.tensor([5, 3_000, 50_000])
FUNCTIONS = {
    "hash": lambda x: x * 1_000_003 % 997,
    "in place": lambda x: x.clone().mul_(1_000_003) % 997,
    "alpha": lambda x: torch.sub(x, x, alpha=100_000) // 100,
    "shift": lambda x: (x << 20) >> 20,
    "power": lambda x: x**3 % 7,
    "sum": lambda x: (x * 42_000).sum() // 42_000,
    "cumprod": lambda x: (x * 3).cumprod(0) % 11,
    "product": lambda x: x @ x % 13,
    "cast": lambda x: (x * 2.0**20).long() // 2**20,
    "index_put": lambda x: (x * 0).index_put((x * 0,), x * 42_000, accumulate=True) // 7,
    "scatter_reduce": lambda x: x.scatter_reduce(0, x * 0, x, "prod") % 7,
    "index_add": lambda x: torch.zeros_like(x).index_add(0, x * 0, x * 42_000) // 7,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_never_wraps(name):
    function = FUNCTIONS[name]
    model = reopen(Call(function), [LARGE], "export" if name == "hash" else "trace")
    compiled = jax.jit(model)
    assert compiled(SMALL.numpy()).tolist() == function(SMALL).tolist()
    with pytest.raises(OverflowError, match="jax_enable_x64"):
        model(LARGE.numpy())
    with pytest.raises(Exception, match="jax_enable_x64"):
        compiled(LARGE.numpy()).tolist()
    with jax.enable_x64(True):
        assert jax.jit(model)(LARGE.numpy()).tolist() == function(LARGE).tolist()


def test_under_other_transforms():
    model = reopen(Call(FUNCTIONS["hash"]), [LARGE], "export")
    small, large = np.int32(SMALL.tolist()), np.int32(LARGE.tolist())
    expected = FUNCTIONS["hash"](SMALL).tolist()
    mapped = jax.jit(jax.vmap(model))
    assert mapped(np.stack([small, small])).tolist() == [expected] * 2
    with pytest.raises(Exception, match="jax_enable_x64"):
        mapped(np.stack([small, large])).tolist()
    mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))
    split = jax.shard_map(model, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    assert jax.jit(split)(small).tolist() == expected
    with pytest.raises(OverflowError):
        jnd.checked(jax.jit(model))(large)
    assert (
        jax.export.export(jax.jit(lambda x: model(x).data))(small).call(small).tolist() == expected
    )
    with jax.enable_x64(True):  # An input that is narrower than it was in the export is widened.
        assert model(large).tolist() == FUNCTIONS["hash"](LARGE).tolist()
