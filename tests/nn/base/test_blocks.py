"""Under `jit`, a model's identical blocks are traced once, and give what they give one by one."""

import jax
import pytest

import jnd
from jnd import nn
from tests.support.reference import assert_close, randn

KEY, X = jnd.random.key(0), jnd.array(randn(4, 3))


def stack(*last, widths=(3, 3, 3, 3, 3)):
    keys = jax.random.split(KEY, len(widths) - 1)
    return nn.Sequential(
        *(
            nn.Sequential(nn.Linear(n, m, key=key), nn.BatchNorm1d(m), nn.Dropout(0.5), *last)
            for n, m, key in zip(widths, widths[1:], keys, strict=False)
        )
    )


def traces(f, *args):
    calls = [e for e in jax.make_jaxpr(f)(*args).eqns if e.params.get("name") == "block"]
    return len(calls), len({id(call.params["jaxpr"]) for call in calls})


def trained(model, key):
    def loss(model):
        y, model = nn.train(model, X, key=key)
        return (y**3).sum(), nn.state_dict(model)

    (value, state), grads = nn.value_and_grad(loss, has_aux=True)(model)
    return value, state, grads


def test_blocks_share_a_trace_if_their_shapes_agree():
    assert traces(lambda model: model(X), stack()) == (4, 1)
    assert traces(lambda model: nn.train(model, X, key=KEY), stack()) == (4, 1)
    assert traces(lambda model: model(X), stack(widths=(3, 3, 3, 5))) == (3, 2)


def test_masks_statistics_and_gradients_are_the_eager_ones():
    got, want = jax.jit(trained)(stack(), KEY), trained(stack(), KEY)
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-3), got, want)


def test_code_of_the_users_runs_for_every_block():
    factors = iter([2.0, 3.0, 5.0, 7.0])
    model = nn.Sequential(
        *(nn.Sequential(nn.Identity(), lambda x: x * next(factors)) for _ in "abcd")
    )
    assert_close(jax.jit(lambda x: model(x))(X), X * 210)


def test_an_error_names_its_own_block():
    model = nn.set_at(stack(), "2.0", nn.Linear(9, 3, key=KEY))
    with pytest.raises((ValueError, TypeError), match=r"layer '2\.0' \(Linear\)"):
        jax.jit(lambda x: model(x))(X)
