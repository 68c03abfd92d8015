"""The compiled steps of training and evaluation."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from jnd import nn
from jnd._core.array import ArrayLike, raw, wrap
from jnd._core.dtypes import is_floating
from jnd._core.errors import as_int
from jnd.nn.functional import cross_entropy
from jnd.training._accumulate import train_in_parts
from jnd.training._batches import Batch, row_count
from jnd.training._layout import Layout
from jnd.training._state import TrainState

# Called as `f(output, *targets)`, it returns the mean over the batch.
Metric: TypeAlias = Callable[..., ArrayLike]
Scores: TypeAlias = dict[str, jax.Array]
AnyBatch: TypeAlias = Batch | tuple[Any, ...]


class Step(Protocol):
    """A compiled training step."""

    def __call__(self, state: TrainState, batch: AnyBatch, /) -> tuple[TrainState, Scores]:
        """The next state, and the scores of the batch."""

    def lower(self, state: TrainState, batch: AnyBatch, /) -> jax.stages.Lowered:
        """The program, to be compiled or read."""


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

    def names(self) -> dict[str, Any]:
        """What a checkpoint remembers of this."""
        loss = self.loss.func if isinstance(self.loss, functools.partial) else self.loss
        name = getattr(loss, "__name__", type(loss).__name__)
        return {"loss": name, "metrics": sorted(name for name, _ in self.metrics)}

    def scores(self, output: Any, batch: Batch, layout: Layout) -> Scores:
        """The loss and the metrics over the real rows of `batch`."""

        def over(rows: int | None) -> Scores:
            arguments = (output, *wrapped(batch.arrays[1:]))
            if rows is not None:
                arguments = layout.first_rows(arguments, rows)
            return {k: _scalar(k, f(*arguments)) for k, f in (("loss", self.loss), *self.metrics)}

        if not batch.short:
            return over(None)
        # Slicing, unlike a mask, is exact for any loss: weighted, ignoring or pairwise.
        scores: Scores = lax.cond(
            batch.count == batch.short, lambda: over(batch.short), lambda: over(None)
        )
        return scores


def make_step(
    loss: Metric = cross_entropy,
    metrics: Mapping[str, Metric] | None = None,
    *,
    mesh: Mesh | None = None,
    fsdp: bool = False,
    accumulate: int = 1,
) -> Step:
    """The compiled training step: `state, scores = step(state, batch)`.

    The step reuses the memory of the state that it is given, which cannot be used again. A batch
    comes from `batches`, or is a tuple `(inputs, *targets)`; among several processes, a tuple is
    this process's part. `step.lower(state, batch)` gives the program. Arguments are as in `fit`.
    """
    layout, parts = Layout.of(mesh, fsdp), as_int("accumulate", accumulate, 1)
    step = training_step(Objective.of(loss, metrics), layout, parts)
    return step if mesh is None else _PlacingStep(step, layout, parts)


@dataclasses.dataclass(frozen=True)
class _PlacingStep:
    """A step that first moves its arguments to the mesh, unless they are there."""

    step: Step
    layout: Layout
    parts: int

    def __call__(self, state: TrainState, batch: AnyBatch, /) -> tuple[TrainState, Scores]:
        with self.layout.active():
            return self.step(*self._placed(state, batch))

    def lower(self, state: TrainState, batch: AnyBatch, /) -> jax.stages.Lowered:
        with self.layout.active():
            return self.step.lower(*self._placed(state, batch))

    def _placed(self, state: TrainState, batch: AnyBatch) -> tuple[TrainState, AnyBatch]:
        layout = self.layout
        if isinstance(batch, Batch):
            layout.check_divides(row_count(batch.arrays), self.parts)
            return layout.place(state), batch.replace(arrays=layout.place_whole(batch.arrays))
        return layout.place(state), layout.place_own(tuple(batch))


@functools.lru_cache(maxsize=32)
def training_step(objective: Objective, layout: Layout, parts: int) -> Step:
    """The step for arguments that are in place, cached so that a second `fit` compiles nothing."""

    def train_step(state: TrainState, batch: AnyBatch) -> tuple[TrainState, Scores]:
        whole = batch if isinstance(batch, Batch) else Batch(tuple(batch), None)

        def loss(model: nn.Layer) -> tuple[jax.Array, tuple[nn.Layer, Scores]]:
            inputs = wrapped(whole.arrays[0])
            output, model = train_in_parts(layout.gathered(model), inputs, state.key, parts, layout)
            scores = objective.scores(output, whole, layout)
            # Or XLA would shard the new statistics early, and gather them again for the gradient.
            return scores["loss"], (layout.gathered(model), scores)

        (_, (model, scores)), grads = nn.value_and_grad(loss, has_aux=True)(state.model)
        model, grads = layout.scattered((model, grads))
        updates, opt_state = state.optimizer.update(grads, state.opt_state, nn.parameters(model))
        model, opt_state = layout.scattered((nn.apply_updates(model, updates), opt_state))
        state = state.replace(model=model, opt_state=opt_state, step=state.step + 1)
        return state, layout.gathered(scores)

    return jax.jit(train_step, donate_argnums=0)


@functools.lru_cache(maxsize=32)
def evaluation_step(objective: Objective, layout: Layout) -> Callable[[nn.Layer, Batch], Scores]:
    """The compiled scoring of one batch, in inference."""

    def evaluate_batch(model: nn.Layer, batch: Batch) -> Scores:
        output = layout.gathered(model)(wrapped(batch.arrays[0]))
        return layout.gathered(objective.scores(output, batch, layout))

    return jax.jit(evaluate_batch)


def wrapped(tree: Any) -> Any:
    """`tree` with every array an `NDArray`, as models and losses expect."""
    return jax.tree.map(lambda x: wrap(raw(x)), tree, is_leaf=lambda x: hasattr(x, "dtype"))


def _scalar(name: str, value: ArrayLike) -> jax.Array:
    score = raw(value)
    if score.ndim:
        raise ValueError(f"{name} must be a scalar, the batch's mean, but has shape {score.shape}")
    return score.astype(jnp.promote_types(score.dtype, jnp.float32))
