"""The state of one call of a saved model."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax

from jnd._core.overflow import wrapping
from jnd.io._base.limits import Limits, check_limit
from jnd.io._programs.aten.autocast import Autocast
from jnd.nn._base.context import Context, in_training

# What JAX raises when it needs a value that is traced.
TRACED_ERRORS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class NeedsValues(ValueError):
    """A step of the model cannot be traced."""


class Run:
    """Counts the work done, and knows the modes of training, gradients and autocast."""

    def __init__(self, ctx: Context | None, limits: Limits) -> None:
        self.ctx, self.limits = ctx, limits
        self.grad_enabled = True
        self.autocast: Autocast | None = None
        self._steps = self._depth = 0

    @property
    def training(self) -> bool:
        """Whether the call is under `nn.train`."""
        return in_training(self.ctx) is not None

    def key(self) -> jax.Array:
        """A fresh random key."""
        if (ctx := in_training(self.ctx) or self.ctx) is None or not ctx.stateful:
            raise ValueError(
                "the model draws random numbers, as one that was saved in training mode does for "
                "dropout. Call it as nn.train(model, x, key=key) or nn.run(model, x, key=key), or "
                "save it again after .eval()"
            )
        return ctx.key()

    @contextmanager
    def as_in_torch(self) -> Iterator[None]:
        """Let integers wrap, and operands be promoted whatever JAX has been told to allow."""
        token = wrapping.set(True)
        try:
            with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
                yield
        finally:
            wrapping.reset(token)

    @contextmanager
    def autocasting(self, applies: bool, region: Autocast | None) -> Iterator[None]:
        """Turn autocast on, or for None off. A region for another device does not apply."""
        before = self.autocast
        self.autocast = region if applies else before
        yield
        self.autocast = before

    def spend(self, steps: int) -> None:
        """Count work towards the limit."""
        self._steps += steps
        if self._steps > self.limits.steps:
            check_limit(self.limits, "steps", self._steps, "the steps of the model's code reach")

    @contextmanager
    def deeper(self) -> Iterator[None]:
        """Count a call towards the limit on depth."""
        self._depth += 1
        check_limit(self.limits, "depth", self._depth, "calls in the model's code reach depth")
        yield
        self._depth -= 1


def depends_on_values(what: str) -> NeedsValues:
    """The error for something that has to be known while tracing, and is not."""
    return NeedsValues(
        f"{what} depends on the values in a tensor, which are traced under jit and vmap, where "
        "control flow and shapes must not be data-dependent. Call the model outside them, or write "
        "that step with torch.where or torch.cond and save the model again"
    )
