"""Running an op so that its integers are torch's.

A program's int64 tensors are real ones, whatever JAX's setting. An op on integers alone runs with
64-bit types. One on floats must keep its gradient, so it runs as it is, and only its integer
arguments and results are converted.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jnd._core.array import NDArray, raw, wrap
from jnd.io._programs.aten import narrowing, wide
from jnd.io._programs.aten.promotion import result_type
from jnd.io._programs.aten.table import Kind, Op, names
from jnd.io._programs.aten.tensor import Tensor, bare, held, map_nested, tensors_in

# These read from their first argument by index.
_READING = names("index _unsafe_index index_select gather take take_along_dim embedding one_hot")
# Beside floats, the integers of these are indices or classes.
_INDEXING = _READING | names(
    "index_put _index_put_impl _unsafe_index_put index_add index_copy index_fill index_reduce "
    "scatter scatter_add scatter_reduce embedding_renorm embedding_bag _embedding_bag ctc_loss "
    "_embedding_bag_forward_only nll_loss nll_loss_nd nll_loss2d nll_loss_forward "
    "nll_loss2d_forward cross_entropy_loss"
)
# And of these, as of any pointwise op, they become floats.
_PROMOTING = names("cat concat concatenate stack outer ger copy fill")
# The result has the dtype of the first argument, whatever the others have.
_FILLING = names("copy fill masked_fill index_fill")
# The integers that these give are positions, or zeros and ones.
_SMALL = names(
    "argmax argmin argsort nonzero argwhere count_nonzero searchsorted bucketize "
    "zeros_like ones_like new_zeros new_ones torchvision::nms"
)
# These give positions, or integers that are among their arguments.
_SELECTING = _READING | names(
    "where masked_fill cat stack repeat flip roll max min amax amin maximum minimum clamp sort "
    "topk _to_copy copy constant_pad_nd pad"
)
_REMAINDERS = names("remainder mod fmod")
_COUNTING = names("sum cumsum")


def compute(name: str, op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
    """What the op gives for arguments that hold `Tensor`s."""
    unwrap = held if op.kind is Kind.HELD else bare

    def run(given: Any) -> Any:
        return op.function(*given[0], **given[1])

    if wide.is_on():
        return run(unwrap((args, kwargs)))
    inputs = tensors_in((args, kwargs))[: 1 if name in _FILLING else None]
    floats = [x.value.data for x in inputs if _is_inexact(x)]

    def with_int32() -> Any:
        return run(unwrap(map_nested(lambda x: _operand(name, op, x, floats), (args, kwargs))))

    def with_int64() -> Any:
        given = map_nested(_without_gradient, unwrap((args, kwargs)))
        return wide.call(lambda: map_nested(_as_held, run(given)))

    if name in _INDEXING and not floats:
        # An index that is out of range must be found outside `wide.call`, which hides it.
        result = raw(with_int32())
        if args[0].dtype != wide.INT64:
            return result
        if name in _READING and _is_small(args[0]):
            return _widened(result)
        return jax.lax.optimization_barrier((with_int64(), result))[0]
    if not floats and op.kind is not Kind.RANDOM:
        return with_int64()
    result = with_int32()
    # A lone int32 comes from a cast of some kind, which may have asked for either width.
    is_cast = getattr(result, "dtype", None) == np.int32 and name not in _SMALL
    return with_int64() if is_cast and op.kind is not Kind.RANDOM else map_nested(_widened, result)


def note_small(name: str, args: Any, kwargs: dict[str, Any], results: list[Tensor]) -> None:
    """Mark the op's int64 results if they are sure to fit in 32 bits, and so need no check."""
    for x in results:
        if x.dtype == wide.INT64 and isinstance(x.value.data, jax.core.Tracer):
            x.memory.small = _stays_small(name, args, kwargs, results)


def _stays_small(name: str, args: Any, kwargs: dict[str, Any], results: list[Tensor]) -> bool:
    if name in _REMAINDERS:
        return _is_small(args[1])
    if name in _COUNTING:
        return bool(args[0].dtype == np.bool_)
    if name in _SELECTING and all(map(_is_small, jax.tree.leaves((args, kwargs)))):
        return True
    return name in _SMALL or any(map(_is_inexact, results))  # Positions come beside floats.


def narrowed(x: Tensor, what: str) -> NDArray:
    """The values of a tensor as the caller can hold them: int64 must fit in int32."""
    if x.dtype != wide.INT64 or wide.is_on():
        return x.value
    data = x.value.data
    return wrap(wide.cast(data, np.int32) if _is_small(x) else narrowing.exact(data, what))


def _operand(name: str, op: Op, x: Any, floats: list[jax.Array]) -> Any:
    if not isinstance(x, Tensor) or x.dtype != wide.INT64:
        return x
    if name in _INDEXING:
        return Tensor.of(wrap(narrowing.clipped(x.value.data)))
    if op.kind is Kind.POINTWISE or name in _PROMOTING:
        return Tensor.of(wrap(wide.cast(x.value.data, result_type(*floats))))
    return Tensor.of(narrowed(x, f"an argument of {name}"))


def _is_small(x: Any) -> bool:
    if not isinstance(x, Tensor):
        return type(x) not in (int, float) or abs(x) < 2**31
    if x.dtype != wide.INT64:
        return bool(np.can_cast(x.dtype, np.int32))
    known = not isinstance(x.memory.value.data, jax.core.Tracer)
    return x.memory.small or (known and narrowing.in_range(x.memory.value.data))


def _is_inexact(x: Any) -> bool:
    return hasattr(x, "dtype") and bool(jnp.issubdtype(x.dtype, jnp.inexact))


def _widened(x: Any) -> Any:
    is_traced = isinstance(x, NDArray | jax.Array)  # Or else it is NumPy's, and wide already.
    return wide.cast(raw(x), wide.INT64) if is_traced and x.dtype == np.int32 else x


def _without_gradient(x: Any) -> Any:
    return jax.lax.stop_gradient(x) if isinstance(x, NDArray | jax.Array) and _is_inexact(x) else x


def _as_held(x: Any) -> Any:
    return raw(x).astype(wide.held_as(x.dtype)) if isinstance(x, NDArray | jax.Array) else x
