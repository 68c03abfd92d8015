"""`Kernel`, and the one place that chooses among its forms: when a program is lowered."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

Arrays = Sequence[jax.Array]
# The gradients of some outputs, or the tangents of some operands, by position.
Slopes = dict[int, jax.Array]


@dataclasses.dataclass(frozen=True)
class Kernel:
    """An op with its static settings. Every form takes bare arrays and returns a sequence of them.

    Only `plain` is needed. `transforms.py` derives `jvp`, gradients and `vmap` from the forms.
    """

    # The outputs that the backward methods read.
    kept: ClassVar[tuple[int, ...]] = ()

    def plain(self, *operands: Any) -> Arrays:
        """The definition in XLA's own operations, which is what an accelerator runs."""
        raise NotImplementedError

    def portable(self, *operands: Any) -> Arrays:
        """The form for a CPU without the native library. It avoids XLA's slowest paths."""
        return self.plain(*operands)

    def native(self, *operands: Any) -> Arrays | None:
        """Calls into the native library, or None where that does not apply."""
        return None

    def outline(self, *operands: Any) -> Arrays:
        """Anything with the outputs' shapes, dtypes and shardings, if it is quicker to trace."""
        return self.plain(*operands)

    def backward(self, operands: Arrays, kept: Arrays, slopes: Slopes) -> Slopes | None:
        """The operands' gradients in XLA's operations, where autodiff would repeat costly work."""
        return None

    def native_backward(
        self, operands: Arrays, kept: Arrays, slopes: Slopes, wanted: Sequence[int]
    ) -> Slopes | None:
        """The gradients of at least the `wanted` operands from the native library, or None."""
        return None

    def mapped(self, operands: Arrays, axes: Sequence[int | None]) -> Arrays | None:
        """The outputs under `vmap` over axis 0, if there is a better way than item by item."""
        return None

    def __call__(self, *operands: jax.Array) -> Arrays:
        types = [jax.typeof(x) for x in operands]
        # Forms are chosen by size, which an exported symbolic axis does not have.
        if any(jax.export.is_symbolic_dim(n) for x in types for n in x.shape):
            return self.plain(*operands)
        # In `shard_map`, autodiff has to see the steps in order to place its collectives.
        if jax.sharding.get_abstract_mesh().manual_axes:
            forms = {"cpu": self.portable, "default": self.plain}
            outputs: Arrays = lax.platform_dependent(*operands, **forms)
            return outputs
        precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
        bind: Any = functools.partial(kernel_p.bind, kernel=self, precision=precision)
        # A mesh's explicit axes refuse reshapes and weight gradients, so here the compiler decides.
        if any(any(x.sharding.spec) for x in types):
            shardings = [y.sharding for y in jax.eval_shape(self.outline, *operands)]
            bind = jax.sharding.auto_axes(bind, out_sharding=shardings)
        return list(bind(*operands))


@contextlib.contextmanager
def as_called(precision: str | None) -> Iterator[None]:
    """The settings under which to trace a kernel's forms, which happens long after its call."""
    with (
        jax.default_matmul_precision(precision),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


kernel_p = Primitive("jnd_kernel")
kernel_p.multiple_results = True

_outlined = jax.make_jaxpr(lambda kernel, *xs: list(kernel.outline(*xs)), static_argnums=0)
_compiled = jax.jit(kernel_p.bind, static_argnames=("kernel", "precision"))


def _types(*operands: Any, kernel: Kernel, precision: str | None) -> Any:
    with as_called(precision):
        return _outlined(kernel, *operands).out_avals


def _run(*operands: jax.Array, **settings: Any) -> Any:
    with jax.disable_jit(False):
        return _compiled(*operands, **settings)


def _lower(ctx: Any, *values: Any, kernel: Kernel, precision: str | None, cpu: bool) -> Any:
    def form(*operands: jax.Array) -> Arrays:
        with as_called(precision):
            return _on_cpu(ctx, kernel, operands) if cpu else kernel.plain(*operands)

    return mlir.lower_fun(form)(ctx, *values)


def _on_cpu(ctx: Any, kernel: Kernel, operands: Arrays) -> Arrays:
    outputs = kernel.native(*operands) if _may_call_native(ctx.module_context) else None
    if outputs is None:
        return kernel.portable(*operands)
    return [y.astype(want.dtype) for y, want in zip(outputs, ctx.avals_out, strict=True)]


def _may_call_native(module: Any) -> bool:
    """A native call cannot be split among devices, nor travel in an exported file."""
    axes = module.axis_context
    on_one_device = isinstance(axes, mlir.ShardingContext) and axes.num_devices == 1
    return on_one_device and not module.lowering_parameters.for_export


kernel_p.def_abstract_eval(_types)
kernel_p.def_impl(_run)
mlir.register_lowering(kernel_p, functools.partial(_lower, cpu=False))
mlir.register_lowering(kernel_p, functools.partial(_lower, cpu=True), platform="cpu")
