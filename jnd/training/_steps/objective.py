"""What a run minimises: a loss of the model's output, or an objective that calls the model."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import jax

from jnd import nn
from jnd._core.array import ArrayLike
from jnd._core.tracing import trace_state
from jnd.nn._base.context import register_context, start
from jnd.nn.functional import cross_entropy
from jnd.training._data.trees import leading_rows, row_count
from jnd.training._sharding import Sharding
from jnd.training._steps.accumulate import in_parts, joined_outputs
from jnd.training._steps.metrics import accuracy
from jnd.training._steps.scores import Scores, joined, measured

# Called as `f(output, *targets)`, it returns the mean over the batch.
Metric: TypeAlias = Callable[..., ArrayLike]
# Called as `f(model, batch, ctx)`, it returns the loss, or the loss and a dict of logs.
ObjectiveFunction: TypeAlias = Callable[[Any, Any, nn.Context], Any]
Trained: TypeAlias = tuple[jax.Array, Scores, nn.Layer]
F = TypeVar("F")


@dataclasses.dataclass(frozen=True)
class OutputLoss:
    """A loss and metrics of the model's output, for batches of `(inputs, *targets)`."""

    loss: Metric
    metrics: tuple[tuple[str, Metric], ...]
    step: jax.Array | None = None

    @property
    def functions(self) -> list[Any]:
        """The user's functions."""
        return [self.loss, *(f for _, f in self.metrics)]

    def settings(self) -> dict[str, Any]:
        """What a checkpoint remembers of this."""
        loss = self.loss.func if isinstance(self.loss, functools.partial) else self.loss
        name = getattr(loss, "__name__", type(loss).__name__)
        return {"loss": name, "metrics": sorted(name for name, _ in self.metrics)}

    def train(
        self, model: nn.Layer, batch: Any, key: jax.Array, parts: int, sharding: Sharding
    ) -> Trained:
        """The loss and the scores in training, and the model with its buffers updated."""

        def in_turn(inputs: Any) -> tuple[Any, nn.Layer]:
            # The loss may compare samples, so it sees the outputs of all the parts at once.
            results, trained = in_parts(self.forward, model, inputs, key, parts, sharding)
            return joined_outputs(results, row_count(inputs), parts, sharding), trained

        run = functools.partial(self.forward, model, key=key) if parts == 1 else in_turn
        return self.measure(run, batch, parts)

    def forward(self, model: nn.Layer, inputs: Any, key: jax.Array) -> tuple[Any, nn.Layer]:
        """The output in training with the terms of `ctx.add_loss`, and the updated model."""
        output, trained, losses, _ = start("fit", model, (inputs,), {}, key, self.step)
        return (output, losses), trained

    def score(self, model: Any, batch: Any, key: jax.Array) -> Scores:
        """The scores in inference."""
        return self.measure(lambda x: ((model(x), {}), model), batch)[1]

    def measure(self, run: Callable[[Any], tuple[Any, Any]], batch: Any, parts: int = 1) -> Trained:
        """The loss and the scores of `(output, terms), other = run(inputs)`, and that `other`."""
        if not isinstance(batch, tuple | list):
            kind = "one array" if hasattr(batch, "dtype") else type(batch).__name__
            raise TypeError(
                f"each batch must be a tuple or list (inputs, *targets), got {kind}. Data that is "
                "not yet in batches must be a tuple such as (images, labels). Other kinds of batch "
                "need an objective=, which is given the whole batch"
            )

        def scores() -> tuple[dict[str, Any], nn.Layer]:
            (output, terms), model = run(batch[0])
            functions = ("loss", self.loss), *self.metrics
            return _with_terms({k: f(output, *batch[1:]) for k, f in functions}, terms), model

        return measured(scores, leading_rows(jax.tree.leaves(batch)), parts)


@dataclasses.dataclass(frozen=True)
class UserObjective:
    """A function of the model, the whole batch and a context."""

    function: ObjectiveFunction
    step: jax.Array | None = None

    @property
    def functions(self) -> list[Any]:
        """The user's functions."""
        return [self.function]

    def settings(self) -> dict[str, Any]:
        """What a checkpoint remembers of this."""
        return {"loss": "an objective", "metrics": []}

    def train(
        self, model: nn.Layer, batch: Any, key: jax.Array, parts: int, sharding: Sharding
    ) -> Trained:
        """The loss and the scores in training, and the model with its buffers updated."""
        if parts == 1:
            return self._train_whole(model, batch, key)

        def train_part(model: nn.Layer, part: Any, key: jax.Array) -> tuple[Scores, nn.Layer]:
            return self._train_whole(model, part, key)[1:]

        results, model = in_parts(train_part, model, batch, key, parts, sharding)
        scores = joined([stack for _, stack in results])
        return scores.value("loss"), scores, model

    def score(self, model: Any, batch: Any, key: jax.Array) -> Scores:
        """The scores in inference."""

        def scores() -> tuple[dict[str, Any], None]:
            return _named(self.function(model, batch, _ValidationContext(key, self.step))), None

        return measured(scores, leading_rows(jax.tree.leaves(batch)))[1]

    def _train_whole(self, model: nn.Layer, batch: Any, key: jax.Array) -> Trained:
        def scores() -> tuple[dict[str, Any], nn.Layer]:
            called = start("fit", Objective(model), (self.function, batch), {}, key, self.step)
            return _with_terms(_named(called.output), called.losses), called.model.model

        return measured(scores, leading_rows(jax.tree.leaves(batch)))


Goal: TypeAlias = OutputLoss | UserObjective


def goal_of(
    loss: Metric, metrics: Mapping[str, Metric] | None, objective: ObjectiveFunction | None
) -> Goal:
    """The goal for a user's arguments. With no metrics named, a classifier gets its accuracy."""
    if objective is not None:
        if loss is not cross_entropy or metrics:
            raise TypeError(
                "objective= takes the place of loss= and metrics=. To report more, have it return "
                'the loss and logs: return loss, {"accuracy": training.accuracy(logits, labels)}'
            )
        return UserObjective(as_function("objective", objective))
    if metrics is None:
        metrics = {"accuracy": accuracy} if loss is cross_entropy else {}
    if not isinstance(metrics, Mapping) or "loss" in metrics:
        raise TypeError(
            'metrics must be a dict such as {"accuracy": accuracy}, with no "loss" in it, '
            f"got {metrics!r}"
        )
    named = tuple((name, as_function(f"the metric {name!r}", f)) for name, f in metrics.items())
    return OutputLoss(as_function("loss", loss), named)


def as_function(name: str, f: Callable[..., F]) -> Callable[..., F]:
    """The argument `name`, which must be a function."""
    if not callable(f):
        raise TypeError(f"{name} must be a function, got {f!r}")
    return f


class Objective(nn.Layer):
    """A model under an objective, so that `nn.train` gives the objective its context."""

    _wrapped = "model"

    def __init__(self, model: nn.Layer) -> None:
        self.model = model

    def __call__(self, function: ObjectiveFunction, batch: Any, ctx: nn.Context) -> Any:
        return function(self.model, batch, ctx)


class _ValidationContext(nn.Context):
    """An inference context that has keys, for an objective that draws noise."""

    def __init__(self, key: jax.Array, step: jax.Array | None) -> None:
        super().__init__()
        self._step = step
        self._source, self._count, self._home = key, 0, trace_state()

    def key(self) -> jax.Array:
        if self._home != trace_state():
            raise RuntimeError(
                "ctx.key cannot be called in an inner scan, vmap, remat, cond or jit during "
                "validation, where keys would repeat. Split keys from ctx.key() outside it"
            )
        self._count += 1
        return jax.random.fold_in(self._source, self._count)


# Inside a transform it is a plain inference context, which has no keys.
register_context(_ValidationContext)


def _with_terms(scores: dict[str, Any], terms: Mapping[str, Any]) -> dict[str, Any]:
    """`scores` with the terms of `ctx.add_loss` beside them, and added to their loss."""
    if taken := scores.keys() & terms.keys():
        raise ValueError(f"ctx.add_loss: {min(taken)!r} is already the name of a score")
    return scores | {"loss": sum(terms.values(), scores["loss"])} | dict(terms)


def _named(result: Any) -> dict[str, Any]:
    loss, logs = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    is_number = hasattr(loss, "dtype") or isinstance(loss, float)
    if not is_number or not isinstance(logs, Mapping) or "loss" in logs:
        raise TypeError(
            'the objective must return the loss, or the loss and a dict of scalars with no "loss" '
            f"in it, got a {type(loss).__name__} and a {type(logs).__name__}"
        )
    return {"loss": loss, **logs}
