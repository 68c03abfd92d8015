"""An ONNX op as a JAX primitive, so that a rule can be written with `jax.numpy` around it."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive

node_p = Primitive("jnd_onnx_node")
node_p.multiple_results = True
node_p.def_abstract_eval(lambda *_, outputs, **__: [jax.core.ShapedArray(*y) for y in outputs])


class Unwritable(Exception):
    """ONNX has no form for this use of an op. The message says what is in the way."""


def nodes(op: str, outputs: Sequence[tuple[Any, Any]], /, *inputs: Any, **attributes: Any) -> Any:
    """The results of an op, given the shape and the dtype of each.

    An input is an array; None, if it is left out; or a size or a tuple of sizes, for an int64 one.
    """
    while inputs[-1] is None:  # ONNX Runtime does not fuse an op that has a blank last input.
        inputs = inputs[:-1]
    template = tuple(... if isinstance(x, jax.Array) else x for x in inputs)
    return node_p.bind(
        *(x for x in inputs if isinstance(x, jax.Array)),
        op=op,
        template=template,
        outputs=tuple((tuple(shape), dtype) for shape, dtype in outputs),
        attributes=tuple(attributes.items()),
    )


def node(op: str, shape: Sequence[Any], x: jax.Array, /, *more: Any, **attributes: Any) -> Any:
    """The result of an op that has one, of the dtype of its first input."""
    return nodes(op, [(shape, x.dtype)], x, *more, **attributes)[0]
