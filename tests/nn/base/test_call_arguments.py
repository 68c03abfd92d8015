"""Every layer takes `ctx` last or by name, and torch's names for its inputs."""

import inspect

import jax
import numpy as np
import pytest

from jnd import nn

KEY = jax.random.key(0)
X = np.float32(np.random.default_rng(0).normal(size=(2, 3, 4, 4)))
ROWS, IDS = X[:, 0], np.array([[0, 1], [2, 0]])
CASES = {
    "linear": (lambda: nn.Linear(4, 2, key=KEY), {"input": X}),
    "bilinear": (lambda: nn.Bilinear(4, 4, 2, key=KEY), {"input1": X, "input2": X + 1}),
    "transposed": (lambda: nn.ConvTranspose2d(3, 2, 2, key=KEY), {"input": X}),
    "bag": (lambda: nn.EmbeddingBag(3, 2, key=KEY), {"input": IDS}),
    "loss": (nn.MSELoss, {"input": X, "target": X + 1}),
    "classes": (nn.CrossEntropyLoss, {"input": ROWS[0, :2], "target": IDS[0]}),
    "unpool": (lambda: nn.MaxUnpool1d(2), {"input": ROWS[0, :2, :2], "indices": IDS}),
    "lstm": (lambda: nn.LSTM(4, 2, key=KEY), {"input": ROWS}),
    "cell": (lambda: nn.GRUCell(4, 2, key=KEY), {"input": ROWS[0]}),
    "attention": (
        lambda: nn.MultiheadAttention(4, 2, key=KEY),
        {"query": ROWS, "key": ROWS, "value": ROWS},
    ),
    "sequential": (lambda: nn.Sequential(nn.Dropout(), nn.ReLU()), {"input": X}),
    "scan": (lambda: nn.Scan([nn.Linear(4, 4, key=KEY)]), {"input": X}),
    "frozen": (lambda: nn.freeze(nn.Linear(4, 2, key=KEY)), {"input": X}),
}


@pytest.mark.parametrize("name", CASES)
def test_every_spelling_gives_the_same(name):
    build, inputs = CASES[name]
    layer, ctx, args = build(), nn.Context.inference(), inputs.values()
    want = layer(*args)
    for got in (
        layer(*args, ctx),
        layer(*args, ctx=ctx),
        layer(**inputs),
        layer(**inputs, ctx=ctx),
    ):
        jax.tree.map(np.testing.assert_array_equal, got, want)


def test_every_built_in_layer_declares_ctx():
    classes = [c for c in map(vars(nn).get, nn.__all__) if inspect.isclass(c)]
    layers = [c for c in classes if issubclass(c, nn.Layer) and c.__call__ is not nn.Layer.__call__]
    assert len(layers) > 100
    assert not [c for c in layers if "ctx" not in inspect.signature(c.__call__).parameters]


def test_ctx_may_follow_any_number_of_optional_arguments():
    class Model(nn.Layer):
        def __init__(self):
            self.attention = nn.MultiheadAttention(4, 2, dropout=0.5, key=KEY)

        def __call__(self, x, ctx):
            return self.attention(x, x, x, np.zeros((4, 2), bool), ctx)[0]

    assert not np.allclose(nn.train(Model(), ROWS, key=KEY)[0], Model()(ROWS, None))


def test_a_users_layer_needs_no_ctx_and_may_call_it_something_else():
    class Plain(nn.Layer):
        def __call__(self, x):
            return x

    class Own(nn.Layer):
        def __call__(self, x, context, **rest):
            return context, rest

    ctx = nn.Context.inference()
    assert Plain()(1, ctx) == Plain()(1, ctx=ctx) == Plain()(input=1) == 1
    assert Own()(1, ctx) == (ctx, {})
    assert Own()(1, 2, ctx=ctx, input=3) == (2, {"ctx": ctx, "input": 3})
