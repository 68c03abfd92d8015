"""The compiled steps of training and evaluation."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jnd import nn
from jnd._core.array import ArrayLike, raw, wrap
from jnd._core.dtypes import is_floating
from jnd.nn.functional import cross_entropy
from jnd.training._batches import Batch
from jnd.training._state import TrainState

# Called as `f(output, *targets)`, it returns the mean over the batch.
Metric: TypeAlias = Callable[..., ArrayLike]
Scores: TypeAlias = dict[str, jax.Array]
Step: TypeAlias = Callable[[TrainState, Batch | tuple[Any, ...]], tuple[TrainState, Scores]]


def accuracy(logits: ArrayLike, labels: ArrayLike) -> jax.Array:
    """The share of `labels` that have the largest logit, with classes on axis 1.

    Labels of -100, which `cross_entropy` ignores, are not counted. Probabilities in the logits'
    shape stand for their likeliest class.
    """
    scores, target = raw(logits), raw(labels)
    if target.shape == scores.shape and is_floating(target.dtype):
        target = target.argmax(1)
    guess = scores.argmax(1)
    if guess.shape != target.shape:
        raise ValueError(f"accuracy: labels {target.shape} do not fit logits {scores.shape}")
    target = target.astype(guess.dtype)
    return (guess == target).sum() / (target != -100).sum()


class Objective(NamedTuple):
    """A loss and metrics, in a form that can key a cache."""

    loss: Metric
    metrics: tuple[tuple[str, Metric], ...]

    @classmethod
    def of(cls, loss: Metric, metrics: Mapping[str, Metric] | None) -> "Objective":
        """With no metrics named, a classifier gets its accuracy."""
        if metrics is None:
            metrics = {"accuracy": accuracy} if loss is cross_entropy else {}
        if not isinstance(metrics, Mapping) or "loss" in metrics:
            raise TypeError(
                'metrics must be a dict such as {"accuracy": accuracy}, with no "loss" in it, '
                f"got {metrics!r}"
            )
        return cls(loss, tuple(metrics.items()))

    def scores(self, output: Any, batch: Batch) -> Scores:
        """The loss and the metrics over the real rows of `batch`."""

        def over(rows: int | None) -> Scores:
            arguments = (output, *wrapped(batch.arrays[1:]))
            if rows is not None:
                arguments = jax.tree.map(lambda x: x[:rows] if x.ndim else x, arguments)
            return {k: _scalar(k, f(*arguments)) for k, f in (("loss", self.loss), *self.metrics)}

        if not batch.short:
            return over(None)
        # Slicing, unlike a mask, is exact for any loss: weighted, ignoring or pairwise.
        scores: Scores = lax.cond(
            batch.count == batch.short, lambda: over(batch.short), lambda: over(None)
        )
        return scores


def make_step(loss: Metric = cross_entropy, metrics: Mapping[str, Metric] | None = None) -> Step:
    """The compiled training step: `state, scores = step(state, batch)`.

    The step reuses the memory of the state that it is given, which cannot be used again. A batch
    comes from `batches`, or is a tuple `(inputs, *targets)`.

    Args:
        loss: Called as `loss(output, *targets)`, it returns a scalar.
        metrics: Further such functions to report, by name. With the default loss, `accuracy`.
    """
    return training_step(Objective.of(loss, metrics))


@functools.lru_cache(maxsize=32)
def training_step(objective: Objective) -> Step:
    """`make_step`, cached so that a second `fit` compiles nothing."""

    def train_step(state: TrainState, batch: Batch | tuple[Any, ...]) -> tuple[TrainState, Scores]:
        whole = batch if isinstance(batch, Batch) else Batch(tuple(batch), None)

        def loss(model: nn.Layer) -> tuple[jax.Array, tuple[nn.Layer, Scores]]:
            output, model = nn.train(model, wrapped(whole.arrays[0]), key=state.key)
            scores = objective.scores(output, whole)
            return scores["loss"], (model, scores)

        (_, (model, scores)), grads = nn.value_and_grad(loss, has_aux=True)(state.model)
        updates, opt_state = state.optimizer.update(grads, state.opt_state, nn.parameters(model))
        model = nn.apply_updates(model, updates)
        return state.replace(model=model, opt_state=opt_state, step=state.step + 1), scores

    return jax.jit(train_step, donate_argnums=0)


@functools.lru_cache(maxsize=32)
def evaluation_step(objective: Objective) -> Callable[[nn.Layer, Batch], Scores]:
    """The compiled scoring of one batch, in inference."""

    def evaluate_batch(model: nn.Layer, batch: Batch) -> Scores:
        return objective.scores(model(wrapped(batch.arrays[0])), batch)

    return jax.jit(evaluate_batch)


def wrapped(tree: Any) -> Any:
    """`tree` with every array an `NDArray`, as models and losses expect."""
    return jax.tree.map(lambda x: wrap(raw(x)), tree, is_leaf=lambda x: hasattr(x, "dtype"))


def _scalar(name: str, value: ArrayLike) -> jax.Array:
    score = raw(value)
    if score.ndim:
        raise ValueError(f"{name} must be a scalar, the batch's mean, but has shape {score.shape}")
    return score.astype(jnp.promote_types(score.dtype, jnp.float32))
