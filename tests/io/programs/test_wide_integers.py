"""A program's int64 is torch's, though JAX's 64-bit types are off."""

import jax
import numpy as np
import optax
import pytest

import jnd
import jnd.nn.functional as F
from jnd import nn, training
from jnd._core.dtypes import enable_x64
from tests.io.programs.saving import Call, assert_same_gradients, assert_same_outputs, reopen
from tests.support.reference import assert_close, randn, torch

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
IDS = torch.tensor([5, 90_000, 1_500_000])


def arithmetic(x):
    big, written = x * 1_000_003, x.clone()
    written[1:].mul_(2**33)
    scrambled = (big * 6364136223846793005 + 1442695040888963407) ^ (x << 40)  # It passes 64 bits.
    results = (
        *(big, scrambled, scrambled >> 7, written, x**3, big.sum(), big.cumsum(0), x.prod(), x @ x),
        *(torch.sub(x, x, alpha=100_000), -big // 7, big.sort(descending=True)[0], big.max()),
        *(big[x % 3], big.index_add(0, x * 0, big), x.scatter_reduce(0, x * 0, x, "prod")),
        *((x * 2.0**20).long(), torch.where(x > 5, x, 2**63 - 1), big.clamp(max=2**35)),
        *(big.int(), x.int() * 1_000_003, (x.byte() * 0 + 255).sum() * 2**30, big.view(3, 1).t()),
        torch.arange(3) * 2**32 + x,
    )
    return *(y % 4093 for y in results), big > 2**32, big * 0.5, x.float() + big, big.argmin()


@pytest.mark.parametrize("form", ["export", "trace"])
def test_arithmetic(form):
    model, expected = reopen(Call(arithmetic), [IDS], form), arithmetic(IDS)
    assert_same_outputs(jax.jit(model)(IDS.numpy()), expected, 1e-6)
    if form == "export":
        assert_same_outputs(model(jnd.array(IDS.numpy())), expected, 1e-6)


class Hashed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(101, 2)
        self.register_buffer("primes", torch.tensor([1, 2654435761, 805459861]))

    def forward(self, ids):
        return self.table((ids * self.primes).cumsum(-1) % 101).sum(-2)


@pytest.mark.parametrize("form", ["decomposed", "script"])
def test_under_every_transform(form):
    module, ids = Hashed(), torch.stack([IDS, IDS + 1])
    model, x, expected = reopen(module, [ids], form), np.int32(ids.numpy()), module(ids)
    assert_same_gradients(model, module, ids)
    assert_close(jax.vmap(jax.jit(model))(x[None])[0], expected)
    assert_close(jax.lax.scan(lambda _, x: (0, model(x)), 0, x[None])[1][0], expected)
    assert_close(jnd.checked(jax.jit(model))(x), expected)
    mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))
    split = jax.shard_map(model, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    assert_close(jax.jit(split)(x), expected)
    with enable_x64(True):
        np.testing.assert_allclose(model(ids.numpy()), expected.detach(), 1e-6)

    state = training.TrainState.create(model, optax.sgd(1.0), key=jax.random.key(0))
    tuned = training.fit(state, (x, randn(2, 2)), loss=F.mse_loss, progress=False)[0].model
    module.zero_grad()
    torch.nn.functional.mse_loss(expected, torch.tensor(randn(2, 2))).backward()
    weight = module.table.weight - module.table.weight.grad
    assert_close(jnd.porting.to_torch(tuned, module).table.weight.detach(), weight)


def test_loops_carry_it():
    def loop(x):
        step = lambda n, y: (n + 1, y * 1_000_003)  # noqa: E731
        return torch.while_loop(lambda n, y: n < x[0], step, (x[0] * 0, x.clone()))[1] % 4093

    assert_close(jax.jit(reopen(Call(loop), [IDS], "export"))(IDS.numpy()), loop(IDS))


def test_what_the_caller_cannot_hold_is_an_error():
    model, small = reopen(Call(lambda x: x * 100_000), [IDS], "export"), np.int32([1, 2, 3])
    mapped, large = jax.jit(jax.vmap(model)), np.int32(IDS.numpy())
    assert mapped(small[None]).tolist() == [[100_000, 200_000, 300_000]]
    for call in (model, jnd.checked(jax.jit(model))):
        with pytest.raises(OverflowError, match="jax_enable_x64"):
            call(large)
    with pytest.raises(Exception, match="jax_enable_x64"):
        mapped(np.stack([small, large])).tolist()
    with pytest.raises(OverflowError, match=r"jnd\.export"):
        jax.export.export(jax.jit(lambda x: model(x).data))(small)
    with enable_x64(True):  # An input that is narrower than it was in the export is widened.
        assert model(large).tolist() == (IDS * 100_000).tolist()


class Generator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seed", torch.tensor(1))

    def forward(self, x):
        self.seed.mul_(100_000)
        return x + self.seed % 7


def test_state_does_not_wrap_either():
    _, model = nn.run(reopen(Generator(), [], "script"), jnd.zeros(1))
    assert model.seed.item() == 100_000
    with pytest.raises(OverflowError, match="state 'seed'"):
        nn.run(model, jnd.zeros(1))


def test_inputs_keep_their_bits_and_indices_their_range():
    pick = Call(lambda x, table: table[x * 2**32 % 2**33] + x % 10)
    model, table = reopen(pick, [IDS * 2, IDS], "trace"), np.int64([7, 8, 9])
    assert model(np.int64([2**40 + 2]), table).tolist() == [7 + (2**40 + 2) % 10]
    for call in (model, jnd.checked(jax.jit(model))):
        for values in (table, np.float32(table)):
            with pytest.raises(IndexError, match="out of range"):
                call(np.int64([1]), values)
    with pytest.raises(IndexError, match="out of range"):
        training.predict(reopen(Call(lambda x: (x * 2**40)[x] % 7), [IDS % 3], "trace"), table)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [(lambda x: (x * 1_000_003 + 11) % 4093, np.int32), (lambda x: x * 1_000_003, np.int64)],
)
def test_an_export_gives_int64_where_a_result_may_need_it(function, dtype):
    program = jnd.export.lower(reopen(Call(function), [IDS], "trace"), IDS.numpy())
    y = jax.export.deserialize(program.serialize()).call(IDS.numpy())
    assert (y.tolist(), y.dtype) == (function(IDS).tolist(), dtype)
