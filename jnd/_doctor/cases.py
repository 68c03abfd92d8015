"""The computations that `jnd doctor --check` runs on two devices."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jnd
from jnd import models, nn, training
from jnd.nn import functional as F

Shapes = list[tuple[int, ...]]


class Case(NamedTuple):
    """A function of arrays of these shapes, and whether to try it in bfloat16 too.

    Most are large enough for a CPU to take the native kernels, and a GPU its tensor cores.
    """

    function: Callable[..., Any]
    shapes: Shapes
    half: bool = False


def _batch_norm(x: Any, weight: Any, bias: Any) -> Any:
    return F.batch_norm(x, None, None, weight, bias, training=True)[0]


def _embedding_loss(table: Any) -> Any:
    ids = np.arange(96) * 7 % 40  # With repeats, so that the gradient adds rows up.
    return F.cross_entropy(F.embedding(ids, table), ids[::-1], reduction="none")


def _lstm(x: Any, into: Any, across: Any) -> Any:
    layer = jax.eval_shape(lambda: nn.LSTM(64, 64, bias=False, key=jax.random.key(0)))
    return layer.replace(weight_ih_l0=into / 8, weight_hh_l0=across / 8)(x)[0]


def causal_attention(q: Any, k: Any, v: Any) -> Any:
    """The attention of a language model."""
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def _padded_attention(q: Any, k: Any, v: Any) -> Any:
    lengths = np.array([100, 37])[:, None, None, None]
    return F.scaled_dot_product_attention(q, k, v, np.arange(128) < lengths, enable_gqa=True)


_IMAGES = (4, 32, 24, 24)
# Long enough to be taken in blocks where it is not fused.
LONG = (1, 2, 640, 64)

CASES = {
    "linear": Case(lambda *xs: F.linear(*xs), [(128, 256), (192, 256), (192,)], half=True),
    "convolution": Case(lambda x, w: F.conv2d(x, w, None, 1, 1), [_IMAGES, (48, 32, 3, 3)], True),
    "depthwise convolution": Case(
        lambda x, w: F.conv2d(x, w, None, 2, 2, 1, 32), [(8, 32, 48, 48), (32, 1, 5, 5)]
    ),
    "transposed convolution": Case(
        lambda x, w: F.conv_transpose2d(x, w, None, 2, 1), [_IMAGES, (32, 16, 4, 4)]
    ),
    "batch norm": Case(_batch_norm, [_IMAGES, (32,), (32,)], half=True),
    "layer norm and GELU": Case(
        lambda x, *affine: F.gelu(F.layer_norm(x, [256], *affine)), [(256, 256), (256,), (256,)]
    ),
    "pooling": Case(lambda x: F.avg_pool2d(F.max_pool2d(x, 3, 2, 1), 2), [_IMAGES]),
    "resizing": Case(lambda x: F.interpolate(x, (37, 40), mode="bilinear"), [_IMAGES]),
    "embedding and cross entropy": Case(_embedding_loss, [(50, 64)]),
    "sorting and running sums": Case(lambda x: jnd.sort(x).cumsum(-1), [(16, 100)]),
    "LSTM": Case(_lstm, [(16, 32, 64), (256, 64), (256, 64)]),
    "causal attention": Case(causal_attention, [LONG] * 3, half=True),
    "padded, grouped attention": Case(
        _padded_attention, [(2, 4, 128, 64), (2, 2, 128, 64), (2, 2, 128, 64)], half=True
    ),
}


def with_gradients(case: Case, dtype: Any) -> list[Any]:
    """The output for fixed random inputs, and the gradient of each input."""
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(shape, np.float32) for shape in case.shapes]
    if case.half:  # So that every dtype starts from the same values.
        inputs = [x.astype(jnp.bfloat16) for x in inputs]

    def run(*xs: jax.Array) -> list[jax.Array]:
        y, pull_back = jax.vjp(lambda *xs: case.function(*map(jnd.asarray, xs)).data, *xs)
        cotangent = rng.standard_normal(y.shape, np.float32)
        return [y, *pull_back(jnp.asarray(cotangent, y.dtype))]

    return list(jax.jit(run)(*(x.astype(dtype) for x in inputs)))


def decoded(dtype: Any) -> list[Any]:
    """A small Llama's logits for a prompt, and for one more token from its cache."""
    config = models.LlamaConfig(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
    )

    def run(model: models.Llama, ids: jax.Array) -> list[Any]:
        prompt, cache = model.decode(ids[:, :-1], jnp.arange(16), model.init_cache(2, 32))
        return [prompt, model.decode(ids[:, -1:], jnp.array([16]), cache)[0]]

    model = _filled(lambda key: models.Llama(config, key=key), dtype)
    return list(jax.jit(run)(model, np.arange(34, dtype=np.int32).reshape(2, 17)))


def fitted(dtype: Any, mesh: jax.sharding.Mesh | None = None) -> list[Any]:
    """The losses of a few steps of `fit` on a small CNN, and how far they moved its weights."""

    def network(key: jax.Array) -> nn.Layer:
        features = nn.Conv2d(3, 16, 3, bias=False, key=key), nn.BatchNorm2d(16), nn.GELU()
        return nn.Sequential(*features, nn.AvgPool2d(2), nn.Flatten(), nn.Linear(400, 4, key=key))

    def objective(model: Any, batch: Any, ctx: nn.Context) -> Any:
        return F.cross_entropy(model(batch[0].astype(dtype), ctx), batch[1])

    # Any number of devices gets equal shares of a batch.
    rows = 8 * jax.local_device_count(jax.default_backend())
    x = np.random.default_rng(1).standard_normal((2, rows, 3, 12, 12), np.float32)
    batches = [(images, images[:, 0, 0, :4].argmax(1).astype(np.int32)) for images in x]
    model = _filled(network, dtype)
    state = training.TrainState.create(model, optax.sgd(0.05, 0.9), key=jax.random.key(0))
    state, history = training.fit(
        state, batches, epochs=3, objective=objective, mesh=mesh, progress=False
    )
    before, after = (nn.state_dict(each).values() for each in (model, state.model))
    moves = [np.asarray(new) - np.asarray(old) for old, new in zip(before, after, strict=True)]
    return [np.array(history["loss"]), *moves]


def _filled(make: Callable[[jax.Array], Any], dtype: Any) -> Any:
    """A model with weights from NumPy, since JAX draws other numbers in 64 bits."""
    rng = np.random.default_rng(0)

    def fill(leaf: Any) -> jax.Array:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return jnp.asarray(np.zeros(leaf.shape, leaf.dtype))
        values = 0.1 * rng.standard_normal(leaf.shape) + (leaf.ndim == 1)
        return jnp.asarray(values.astype(np.float32).astype(dtype))

    return jax.tree.map(fill, jax.eval_shape(make, jax.random.key(0)))
