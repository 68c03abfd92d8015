"""`Kernel`, and the one place that chooses among its forms: when a program is lowered."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

Arrays = Sequence[jax.Array]
# The gradients of some outputs, or the tangents of some operands, by position.
ByPosition = dict[int, jax.Array]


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

    def native(self, *operands: Any, **epilogue: Any) -> Arrays | None:
        """Calls into the native library, or None where that does not apply.

        Only products, convolutions and norms over channels take an epilogue.
        """
        return None

    def cuda(self, devices: int, *operands: Any) -> Arrays | None:
        """Calls into NVIDIA's libraries, in a program for this many GPUs, or None."""
        return None

    def abstract(self, *operands: Any) -> Arrays:
        """Anything with the outputs' shapes, dtypes and shardings, if it is quicker to trace."""
        return self.plain(*operands)

    def keeping(self) -> tuple["Kernel", int | None]:
        """The kernel to differentiate, which may keep further outputs; and how many are ours."""
        return self, None

    def backward(self, operands: Arrays, kept: Arrays, cotangents: ByPosition) -> ByPosition | None:
        """The operands' gradients in XLA's operations, where autodiff would repeat costly work."""
        return None

    def native_backward(
        self, operands: Arrays, kept: Arrays, cotangents: ByPosition, wanted: Sequence[int]
    ) -> ByPosition | None:
        """The gradients of at least the `wanted` operands from the native library, or None."""
        return None

    def cuda_backward(
        self, devices: int, operands: Arrays, cotangents: ByPosition, wanted: Sequence[int]
    ) -> ByPosition | None:
        """The gradients of at least the `wanted` operands from NVIDIA's libraries, or None."""
        return None

    def mapped(self, operands: Arrays, axes: Sequence[int | None]) -> Arrays | None:
        """The outputs under `vmap` over axis 0, if there is a better way than item by item."""
        return None

    def __call__(self, *operands: jax.Array) -> Arrays:
        from jnd._kernels import transforms  # noqa: F401  # Registers the primitive's rules.

        # In `shard_map`, autodiff has to see the steps in order to place its collectives.
        if jax.sharding.get_abstract_mesh().manual_axes:
            forms = {"cpu": self.portable, "default": self.plain}
            outputs: Arrays = lax.platform_dependent(*operands, **forms)
            return outputs
        precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
        bind = functools.partial(kernel_p.bind, kernel=self, precision=precision)
        return list(with_auto_axes(bind, self.abstract, *operands))


class Unary(Kernel):
    """A kernel of one array, whose native form also gives its gradient."""

    def native(self, x: jax.Array, dy: jax.Array | None = None) -> Arrays | None:
        """The output, or with the output's gradient `dy`, that of `x`."""
        raise NotImplementedError

    def native_backward(
        self, operands: Arrays, kept: Arrays, cotangents: ByPosition, wanted: Sequence[int]
    ) -> ByPosition | None:
        found = self.native(operands[0], cotangents[0])
        return None if found is None else {0: found[0]}


def with_auto_axes(f: Callable[..., Any], abstract: Callable[..., Any], *arrays: jax.Array) -> Any:
    """`f(*arrays)`, sharded as `abstract(*arrays)` would be.

    A mesh's explicit axes refuse reshapes and weight gradients, so inside `f` the compiler decides.
    """
    if any(any(jax.typeof(x).sharding.spec) for x in arrays):
        shardings = jax.tree.map(lambda y: y.sharding, jax.eval_shape(abstract, *arrays))
        f = jax.sharding.auto_axes(f, out_sharding=shardings)
    return f(*arrays)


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

_abstracted = jax.make_jaxpr(lambda kernel, *xs: list(kernel.abstract(*xs)), static_argnums=0)
_compiled = jax.jit(kernel_p.bind, static_argnames=("kernel", "precision"))


def _types(*operands: Any, kernel: Kernel, precision: str | None) -> Any:
    with as_called(precision):
        return _abstracted(kernel, *operands).out_avals


def _run(*operands: jax.Array, **settings: Any) -> Any:
    with jax.disable_jit(False):
        return _compiled(*operands, **settings)


def _lower(platform: str | None, ctx: Any, *values: Any, kernel: Kernel, precision: Any) -> Any:
    def form(*operands: jax.Array) -> Arrays:
        with as_called(precision):
            # Forms are chosen by size, which an exported symbolic axis does not have.
            if any(jax.export.is_symbolic_dim(n) for x in operands for n in x.shape):
                return kernel.plain(*operands)
            if platform == "cpu":
                return _on_cpu(ctx, kernel, operands)
            return _on_cuda(ctx, kernel, operands) if platform else kernel.plain(*operands)

    return mlir.lower_fun(form)(ctx, *values)


def _on_cpu(ctx: Any, kernel: Kernel, operands: Arrays) -> Arrays:
    # A native call cannot be split among devices.
    outputs = kernel.native(*operands) if _devices(ctx.module_context) == 1 else None
    if outputs is None:
        return kernel.portable(*operands)
    return [y.astype(want.dtype) for y, want in zip(outputs, ctx.avals_out, strict=True)]


def _on_cuda(ctx: Any, kernel: Kernel, operands: Arrays) -> Arrays:
    devices = _devices(ctx.module_context)
    outputs = kernel.cuda(devices, *operands) if devices else None
    return kernel.plain(*operands) if outputs is None else outputs


def _devices(module: Any) -> int:
    """How many devices the program is for; 0 for an exported one, which may call no library."""
    axes = module.axis_context
    is_plain_jit = isinstance(axes, mlir.ShardingContext)
    return axes.num_devices if is_plain_jit and not module.lowering_parameters.for_export else 0


kernel_p.def_abstract_eval(_types)
kernel_p.def_impl(_run)
for _platform in (None, "cpu", "cuda"):
    mlir.register_lowering(kernel_p, functools.partial(_lower, _platform), platform=_platform)
