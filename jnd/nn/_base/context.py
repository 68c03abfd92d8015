"""`train` and `run`, and the context that hands out keys and collects updates and losses."""

import contextvars
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jnd._core.array import ArrayLike, NDArray, raw, wrap
from jnd._core.counter import Counter
from jnd._core.tracing import trace_state
from jnd._kernels.dropout import fold_in
from jnd.nn._base.fusion import fused, unfused
from jnd.nn._base.pytree import N, Node, children, walk, with_children

inside_train = contextvars.ContextVar("inside_train", default=False)

_CROSSED_TRANSFORM = (
    "ctx cannot enter an inner scan, vmap, remat, cond or jit: keys would repeat and buffer "
    "updates would be lost. Use nn.Scan or nn.Remat, which carry it properly, or pass "
    "ctx.inference(), or call nn.train or nn.run inside, with keys split from ctx.key()"
)


class Context:
    """The `ctx` of one call of `nn.train` or `nn.run`. Layers pass it on to those that they call.

    Attributes:
        training: True inside `nn.train`, and False otherwise.
        stateful: Whether `update` and `key` can be used: inside `nn.train` and `nn.run`.
        step: The number of training steps taken so far, as an int32 array.

    >>> class Noise(nn.Layer):
    ...     def __call__(self, x, ctx=None):
    ...         return x + jnd.random.normal(ctx.key(), x.shape) if ctx and ctx.training else x
    >>> y, _ = nn.train(Noise(), jnd.zeros(2), key=jax.random.key(0))
    >>> bool(y.all()), bool(Noise()(jnd.zeros(2)).any())
    (True, False)
    """

    def __init__(self) -> None:
        """An inference context. Only `nn.train` makes a training one."""
        self.training = self.stateful = False
        self._key: jax.Array | None = None
        self._draws: Any = 0
        self._trace: object = None
        self._step: jax.Array | None = None
        self._losses: dict[str, jax.Array] = {}
        # By the layer's id; holding the layer keeps that id from being reused.
        self._updates: dict[int, tuple[Node, dict[str, Any]]] = {}

    @staticmethod
    def inference() -> "Context":
        """A context under which layers act as they do outside `nn.train`."""
        return Context()

    @property
    def step(self) -> jax.Array:
        if self._step is None:
            raise RuntimeError(
                "ctx.step is not known in this call. training.fit gives it, and elsewhere you do: "
                "nn.train_with_losses(model, x, step=n) or training.evaluate(model, data, step=n)"
            )
        return self._step

    def add_loss(self, name: str, value: ArrayLike) -> None:
        """Add a scalar to the loss that `fit` minimises, and log it. Terms of one name add up.

        `nn.train_with_losses` returns the terms. Outside training this does nothing.
        """
        if not isinstance(name, str) or name == "loss":
            raise ValueError(f'ctx.add_loss: the name must be a string but "loss", got {name!r}')
        if (term := raw(value)).ndim or jnp.iscomplexobj(term):
            raise ValueError(
                f"ctx.add_loss: {name!r} must be a real scalar, such as a mean over the batch, but "
                f"is {term.dtype} of shape {term.shape}"
            )
        if self.training:
            self._check_usable("add_loss")
            term = term.astype(jnp.result_type(term, jnp.float32))
            self._losses[name] = self._losses[name] + term if name in self._losses else term

    def key(self) -> jax.Array:
        """A random key, different on every call."""
        self._check_usable("key")
        if self._key is None:
            entry = "nn.train" if self.training else "nn.run"
            raise ValueError(f"this layer draws random numbers: call {entry}(model, x, key=key)")
        self._draws += 1
        return fold_in(self._key, self._draws)

    def update(self, layer: Node, /, **buffers: ArrayLike) -> None:
        """Give buffers of `layer` new values, for the model that `nn.train` or `nn.run` returns.

        As in torch, gradients flow through a new value to whatever reads it. Pass a statistic
        through `jnd.stop_gradient`.
        """
        self._check_usable("update")
        _, pending = self._updates.setdefault(id(layer), (layer, {}))
        for name, value in buffers.items():
            if name not in layer._structure.buffers:
                raise ValueError(
                    f"ctx.update: {name!r} is not a buffer of {type(layer).__name__}. "
                    f"Make it one in __init__: self.{name} = nn.buffer(...)"
                )
            old, new = vars(layer)[name], raw(value)
            if new.shape != old.shape:
                raise ValueError(f"ctx.update: {name} has shape {old.shape}, got {new.shape}")
            if new.dtype != old.dtype and not jnp.issubdtype(old.dtype, jnp.inexact):
                raise TypeError(f"ctx.update: {name} has dtype {old.dtype}, got {new.dtype}")
            if name not in layer._structure.fixed or not self.training:
                if new.dtype != old.dtype or jax.typeof(new).weak_type:
                    new = new.astype(old.dtype)
                if isinstance(old, Counter):
                    pending[name] = value if isinstance(value, Counter) else Counter.of(new, old)
                else:
                    pending[name] = wrap(new) if isinstance(old, NDArray) else new

    def current(self, layer: N) -> N:
        """`layer` with the updates made so far. A layer that may run twice reads buffers here."""
        changes = dict(self._updates.get(id(layer), (layer, {}))[1])
        for name, child in children(layer).items():
            if isinstance(child, Node) and (updated := self.current(child)) is not child:
                changes[name] = updated
        structure = layer._structure
        if added := tuple(name for name in changes if name not in structure.slots):
            grown = {"names": structure.names + added, "children": structure.children + added}
            return with_children(layer, changes, **grown)
        return with_children(layer, changes) if changes else layer

    def __repr__(self) -> str:
        return f"Context(training={self.training})"

    def _traced(self) -> tuple[Any, Any, Any]:
        return self._key, self._step, self._draws

    def _check_usable(self, method: str) -> None:
        if not self.stateful:
            raise RuntimeError(
                f"ctx.{method} is for training, and for nn.run: check ctx.training or "
                "ctx.stateful first"
            )
        if self._trace is None:
            raise RuntimeError("this ctx is spent: it lives for one call of nn.train or nn.run")
        if self._trace != trace_state():
            raise RuntimeError(_CROSSED_TRANSFORM)


def train(model: N, /, *args: Any, key: jax.Array | None = None, **kwargs: Any) -> tuple[Any, N]:
    """Call `model` in training mode: dropout is on, and batch norm uses the batch's statistics.

    Args:
        model: The model, which is not changed.
        *args: Its inputs.
        key: The source of all randomness in the call. Needed if any layer draws from it.
        **kwargs: Further inputs.

    Returns:
        The output, and the model with its buffers updated. For the terms of `ctx.add_loss` too, use
        `nn.train_with_losses`.

    >>> y, norm = nn.train(nn.BatchNorm1d(2), np.float32([[0, 1], [2, 5]]))
    >>> int(norm.num_batches_tracked)
    1
    """
    return start("nn.train", model, args, kwargs, key)[:2]


def train_with_losses(
    model: N,
    /,
    *args: Any,
    key: jax.Array | None = None,
    step: ArrayLike | None = None,
    **kwargs: Any,
) -> tuple[Any, N, dict[str, NDArray]]:
    """`nn.train` for a loop of your own, over a model that uses `ctx.add_loss` or `ctx.step`.

    Args:
        model: The model, which is not changed.
        *args: Its inputs.
        key: The source of all randomness in the call.
        step: What `ctx.step` gives.
        **kwargs: Further inputs.

    Returns:
        The output, the model with its buffers updated, and the scalars to add to the loss by name.

    >>> class Sparse(nn.Layer):
    ...     def __call__(self, x, ctx):
    ...         ctx.add_loss("l1", abs(x).mean() * ctx.step / 100)
    ...         return x
    >>> y, model, losses = nn.train_with_losses(Sparse(), jnd.ones(3), step=50)
    >>> losses["l1"].item()
    0.5
    """
    called = start("nn.train_with_losses", model, args, kwargs, key, step)
    return called.output, called.model, {name: wrap(x) for name, x in called.losses.items()}


def run(model: N, /, *args: Any, key: jax.Array | None = None, **kwargs: Any) -> tuple[Any, N]:
    """Call `model` for inference, and keep the state that the call writes, such as a cache.

    Dropout is off and batch norm uses its running statistics, but layers may call `ctx.update`.

    Args:
        model: The model, which is not changed.
        *args: Its inputs.
        key: For layers that call `ctx.key()` outside training too.
        **kwargs: Further inputs.

    Returns:
        The output, and the model with its buffers updated.

    >>> class Total(nn.Layer):
    ...     def __init__(self):
    ...         self.total = nn.buffer(0.0)
    ...
    ...     def __call__(self, x, ctx):
    ...         ctx.update(self, total=self.total + x)
    ...         return self.total + x
    >>> _, model = nn.run(Total(), 2.0)
    >>> nn.run(model, 3.0)[0].item()
    5.0
    """
    return start("nn.run", model, args, kwargs, key)[:2]


class Called(NamedTuple):
    """What a call under a context leaves. `draws` counts the keys handed out so far."""

    output: Any
    model: Any
    losses: dict[str, jax.Array]
    draws: Any


def start(
    entry: str,
    model: Node,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    key: jax.Array | None,
    step: ArrayLike | None = None,
) -> Called:
    """Call `model` under a new context: for inference if `entry` is "nn.run", or else to train."""
    if not isinstance(model, Node):
        raise TypeError(f"{entry}: model must be an nn.Layer, got {type(model).__name__}")
    if key is not None and not isinstance(key, jax.Array):
        raise TypeError(f"{entry}: key must come from jnd.random.key(seed), got key={key!r}")
    outer = Context()
    outer.training, outer._key, outer._step = entry != "nn.run", key, as_step(step)
    return call_within(outer, model, args, kwargs, 0)


def as_step(step: ArrayLike | None) -> jax.Array | None:
    """The argument `step` as `ctx.step` gives it."""
    if step is None:
        return None
    if (number := raw(step)).ndim or number.dtype.kind not in "iu":
        raise TypeError(f"step must be one integer, got {step!r}")
    return number.astype(jnp.int32)


def call_within(
    outer: Context, model: Node, args: tuple[Any, ...], kwargs: dict[str, Any], draws: Any
) -> Called:
    """Call `model` under a context like `outer`, after `draws` keys. It may be in a transform."""

    def run(*args: Any, **kwargs: Any) -> Called:
        ctx = Context()
        ctx.training, ctx.stateful, ctx._trace = outer.training, True, trace_state()
        ctx._key, ctx._step, ctx._draws = outer._key, outer._step, draws
        token = inside_train.set(ctx.training)
        try:
            with unfused():
                output = call(model, args, kwargs, ctx)
        finally:
            inside_train.reset(token)
            ctx._trace = None
        _check_holds_updated(model, ctx)
        # Sorted, as a transform would leave them.
        return Called(output, ctx.current(model), dict(sorted(ctx._losses.items())), ctx._draws)

    # A gradient leaves only norms over channels joined, which come with filters. For any other
    # model, a trace apart would only add to the time that compiling takes.
    if outer.training and all(getattr(x, "ndim", 0) < 3 for x in jax.tree.leaves(model)):
        return run(*args, **kwargs)
    called: Called = fused(run, args, kwargs, is_training=outer.training)
    return called


def _check_holds_updated(model: Node, ctx: Context) -> None:
    held = {id(layer) for _, layer in walk(model)}
    for layer, _ in ctx._updates.values():
        if id(layer) not in held:
            raise ValueError(
                f"ctx.update: a {type(layer).__name__} updated its buffers, but is not part of the "
                "model, so they would be lost. Call the model's own layers rather than copies "
                "made during the call, or pass ctx.inference()"
            )


def set_state(ctx: Context, layer: Node, name: str, value: Any) -> None:
    """`ctx.update` unchecked, for a saved model, whose state may change its shape or be new."""
    ctx._check_usable("update")
    ctx._updates.setdefault(id(layer), (layer, {}))[1][name] = value


def adopt(ctx: Context, layer: Node, called: Called) -> Any:
    """Record in `ctx` what `call_within` left of a copy of `layer`, and give its output."""
    for (_, old), (_, new) in zip(walk(layer), walk(called.model), strict=True):
        held = {name: vars(new)[name] for name in sorted(old._structure.buffers)}
        if updates := {name: value for name, value in held.items() if value is not None}:
            ctx.update(old, **updates)
    for name, term in called.losses.items():
        ctx.add_loss(name, term)
    ctx._draws = called.draws
    return called.output


def call(f: Any, args: tuple[Any, ...], kwargs: dict[str, Any], ctx: Context | None) -> Any:
    """Call a layer or a function, with `ctx` if it has an argument of that name."""
    if ctx is not None and _takes_context(type(f).__call__ if isinstance(f, Node) else f):
        return f(*args, **kwargs, ctx=ctx)
    return f(*args, **kwargs)


def in_training(ctx: Context | None) -> Context | None:
    """`ctx` if a layer with two modes should train, else None. A forgotten `ctx` is an error."""
    if ctx is None:
        if inside_train.get():
            raise RuntimeError(
                "called without ctx inside nn.train, where it would act as in inference. Take "
                "`ctx` in __call__ and pass it on, as in self.layer(x, ctx). To run it in "
                "inference on purpose, pass ctx.inference()"
            )
        return None
    if not isinstance(ctx, Context):
        raise TypeError(
            f"ctx must be the nn.Context that nn.train makes, got {type(ctx).__name__}. "
            "To train, call nn.train(model, x, key=key)"
        )
    return ctx if ctx.training else None


def key_if_training(ctx: Context | None, needed: bool = True) -> jax.Array | None:
    """A fresh key for a layer that is random only in training, else None."""
    return active.key() if needed and (active := in_training(ctx)) else None


def _takes_context(f: Callable[..., Any]) -> bool:
    try:
        return "ctx" in inspect.signature(f).parameters
    except ValueError:  # Some built-in functions have no signature.
        return False


def _flatten(ctx: Context) -> tuple[tuple[Any], None]:
    if ctx.stateful:
        raise RuntimeError(_CROSSED_TRANSFORM)
    return (ctx._step,), None


def _unflatten(_: None, held: Any) -> Context:
    ctx = Context()
    (ctx._step,) = held
    return ctx


def register_context(cls: type[Context]) -> None:
    """Let an inference context into JAX's transforms, where it keeps only its step."""
    jax.tree_util.register_pytree_node(cls, _flatten, _unflatten)


register_context(Context)
