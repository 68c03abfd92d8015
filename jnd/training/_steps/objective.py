"""What a run minimises: a loss of the model's output, or an objective that calls the model."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias, TypeVar

import jax
import jax.numpy as jnp

from jnd import nn
from jnd._core.array import ArrayLike
from jnd._core.tracing import trace_state
from jnd.nn import functional as F
from jnd.nn._base.context import call, register_context, start
from jnd.nn._base.function_layer import Applied
from jnd.nn.functional import cross_entropy
from jnd.training._data.text import is_text
from jnd.training._data.traits import predicts_next_token
from jnd.training._data.trees import leading_rows, ordered, row_count
from jnd.training._sharding import Sharding
from jnd.training._steps.accumulate import in_parts, joined_outputs
from jnd.training._steps.calling import arguments, explained, split_targets, with_decoder_inputs
from jnd.training._steps.metrics import accuracy
from jnd.training._steps.next_token import (
    has_separate_head,
    next_token_scores,
    next_tokens,
)
from jnd.training._steps.over_all import OverAll, is_mean
from jnd.training._steps.scores import Scores, joined, measured

# Called as `f(output, *targets)`, it returns the mean over the batch.
Metric: TypeAlias = Callable[..., ArrayLike]
# Called as `f(model, batch, ctx)`, it returns the loss, or the loss and a dict of logs.
ObjectiveFunction: TypeAlias = Callable[[Any, Any, nn.Context], Any]
Trained: TypeAlias = tuple[jax.Array, Scores, nn.Layer]
T = TypeVar("T")

# The losses whose mean treats each row alone. Of the first two, `weight` is by class.
ROW_MEANS = (
    F.cross_entropy,
    F.nll_loss,
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
    F.huber_loss,
    F.kl_div,
    F.l1_loss,
    F.mse_loss,
    F.poisson_nll_loss,
    F.smooth_l1_loss,
)
_BY_CLASS = (*ROW_MEANS[:2], accuracy)


@dataclasses.dataclass(frozen=True)
class OutputLoss:
    """A loss and metrics of the model's output, for batches of `(inputs, *targets)`.

    Attributes:
        layout: "tokens" if the output may be `(N, T, classes)`; "next" if, besides, its last
            position has no label.
        means: Whether each metric has been found to be a mean over rows. None if the scores are
            those of single batches.
    """

    loss: Metric
    metrics: tuple[tuple[str, Metric], ...]
    step: jax.Array | None = None
    layout: Literal["rows", "tokens", "next"] = "rows"
    means: dict[str, bool] | None = dataclasses.field(default=None, compare=False)

    @property
    def functions(self) -> list[Any]:
        """The user's functions."""
        return [self.loss, *(f for _, f in self.metrics)]

    def settings(self) -> dict[str, Any]:
        """What a checkpoint remembers of this."""
        loss = self.loss.func if isinstance(self.loss, functools.partial) else self.loss
        name = getattr(loss, "__name__", type(loss).__name__)
        return {"loss": name, "metrics": sorted(name for name, _ in self.metrics)}

    def for_batch(self, model: Any, batch: Any, sharding: Sharding) -> "tuple[Criterion, Any]":
        """The criterion for this model and this batch, and the batch as it takes it."""
        if isinstance(batch, Mapping):
            inputs, targets = split_targets(batch)
            if predicts_next_token(model):
                batch = inputs, next_tokens(inputs, targets)
                is_plain = self.loss is cross_entropy and all(
                    f is accuracy for _, f in self.metrics
                )
                if not is_plain or not has_separate_head(model):
                    return dataclasses.replace(self, layout="next"), batch
                names = tuple(name for name, _ in self.metrics)
                scores = functools.partial(next_token_scores, names, sharding.devices > 1)
                return UserObjective(scores, self.step), batch
            if not targets and self.loss is cross_entropy:
                raise TypeError(
                    f'the loss needs its target in an entry "labels" or "label", but the batch has '
                    f"{list(batch)}. Other kinds of batch need an objective=, which is given the "
                    "whole batch"
                )
            batch = with_decoder_inputs(model, inputs, targets), *targets
        has_tokens = isinstance(batch, tuple | list) and is_text(batch[0])
        return dataclasses.replace(self, layout="tokens") if has_tokens else self, batch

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
        with explained(model, given := arguments(model, inputs)):
            output, trained, losses, _ = start("fit", model, *given, key, self.step)
        return (output, losses), trained

    def score(self, model: Any, batch: Any, key: jax.Array) -> Scores:
        """The scores in inference."""

        def run(inputs: Any) -> tuple[Any, None]:
            with explained(model, given := arguments(model, inputs)):
                return (call(model, *given, None), {}), None

        return self.measure(run, batch)[1]

    def measure(self, run: Callable[[Any], tuple[Any, Any]], batch: Any, parts: int = 1) -> Trained:
        """The loss and the scores of `(output, terms), other = run(inputs)`, and that `other`."""
        if not isinstance(batch, tuple | list):
            kind = "one array" if hasattr(batch, "dtype") else type(batch).__name__
            raise TypeError(
                f"each batch must be a dict, a tuple or list (inputs, *targets), got {kind}. "
                "Data that is not yet in batches must be a tuple such as (images, labels), or "
                "training.Samples. Other kinds of batch need an objective=, which is given the "
                "whole batch"
            )

        rows, held_for = leading_rows(jax.tree.leaves(batch)), list[str]()

        def scores() -> tuple[dict[str, Any], Any]:
            (output, terms), model = run(batch[0])
            arrays = output[:, :-1] if self.layout == "next" else output, *batch[1:]
            held_for[:] = [name for name, f in self.metrics if not self._is_mean(name, f, arrays)]
            if held_for and any(x.shape[:1] != (rows,) for x in jax.tree.leaves(arrays)):
                raise ValueError(
                    f"for the metric {held_for[0]!r}, each output of the model and each target "
                    f"must have one row a sample, got shapes {jax.tree.map(jnp.shape, arrays)}"
                )
            functions = [
                (k, f) for k, f in (("loss", self.loss), *self.metrics) if k not in held_for
            ]
            values = {name: f(*self._laid_out(f, arrays)) for name, f in functions}
            return _with_terms(values, terms), (model, ordered(arrays) if held_for else None)

        loss, found, (model, held) = measured(scores, rows, parts)
        return loss, dataclasses.replace(found, held=held, held_for=tuple(held_for)), model

    def _is_mean(self, name: str, metric: Metric, arrays: tuple[Any, ...]) -> bool:
        if isinstance(metric, OverAll):
            return False
        function, settings = plain_function(metric)
        is_known = function in (accuracy, *ROW_MEANS) and settings.get("reduction") != "sum"
        if is_known or self.means is None or (self.layout != "rows" and function in _BY_CLASS):
            return True
        if name not in self.means:
            self.means[name] = is_mean(metric, arrays, self.layout != "rows")
        return self.means[name]

    def _laid_out(self, f: Metric, arrays: tuple[Any, ...]) -> tuple[Any, ...]:
        """For jnd's own functions, which want the classes on axis 1, a row for each token."""
        if self.layout == "rows" or plain_function(f)[0] not in _BY_CLASS or len(arrays) != 2:
            return arrays
        output, labels = arrays
        if getattr(output, "ndim", 0) != 3 or output.shape[:2] != labels.shape:
            return arrays
        return output.reshape(labels.size, output.shape[2]), labels.reshape(labels.size)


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

    def for_batch(self, model: Any, batch: Any, sharding: Sharding) -> "tuple[Criterion, Any]":
        """This, and the batch as it is."""
        return self, batch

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


Criterion: TypeAlias = OutputLoss | UserObjective


def criterion_of(
    loss: Metric,
    metrics: Mapping[str, Metric] | None,
    objective: ObjectiveFunction | None,
    *,
    joins_batches: bool = True,
) -> Criterion:
    """That of a user's arguments. With no metrics named, a classifier gets its accuracy."""
    if isinstance(loss, OverAll):
        raise TypeError("training.over_all makes a metric, and no loss: it has no gradient")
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
    if not joins_batches and any(isinstance(f, OverAll) for _, f in named):
        raise TypeError("make_step scores one batch. training.over_all is for fit and evaluate")
    return OutputLoss(as_function("loss", loss), named, means={} if joins_batches else None)


def plain_function(f: Any) -> tuple[Any, dict[str, Any]]:
    """The function inside a `partial` or one of jnd's loss layers, and its settings."""
    settings: dict[str, Any] = {}
    if isinstance(f, functools.partial) and not f.args:
        f, settings = f.func, dict(f.keywords)
    if isinstance(f, Applied) and type(f).__module__.startswith("jnd."):
        f, settings = type(f)._function, vars(f) | settings
    return f, settings


def as_function(name: str, f: Callable[..., T]) -> Callable[..., T]:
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
