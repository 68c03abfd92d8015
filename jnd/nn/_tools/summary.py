"""A table of a model's layers, made without running it."""

import dataclasses
import html
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend import core

from jnd._core.errors import as_int
from jnd._core.jaxprs import inner_jaxprs
from jnd._kernels.dispatch import as_called, kernel_p
from jnd._kernels.quantized import QuantizedWeight
from jnd.nn._base.layer import Layer
from jnd.nn._base.parameters import parameters
from jnd.nn._base.pytree import arrays, follow
from jnd.nn._layers.scan_remat import Remat, unrolled
from jnd.nn._tools.watch_calls import watching

_HEADINGS = ("Layer", "Type", "Output", "Parameters", "FLOPs", "Activation bytes")


class Row(NamedTuple):
    """One call of one layer. Its counts include those of the layers inside it."""

    path: str
    type: str
    shapes: tuple[tuple[int, ...], ...]
    parameters: int
    flops: int
    activation_bytes: int


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """What `nn.summary` returns. It prints as a table.

    Attributes:
        rows: The calls, in order. The model's own comes first, and has the path "".
        parameters: The number of weights, buffers left out.
        trainable: How many of those training changes.
        flops: Of the whole call.
        activation_bytes: Of the outputs of all the layers.

    >>> nn.summary(nn.Linear(3, 2, key=jax.random.key(0)), jnd.ones((1, 3))).parameters
    8
    """

    rows: tuple[Row, ...]
    parameters: int
    trainable: int
    flops: int

    @property
    def activation_bytes(self) -> int:
        return self.rows[0].activation_bytes

    def __repr__(self) -> str:
        table = [_HEADINGS, *self._cells()]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        layout = "  ".join(f"{{:{side}{n}}}" for side, n in zip("<<<>>>", widths, strict=True))
        return "\n".join([*(layout.format(*row) for row in table), self._footer()])

    def _repr_html_(self) -> str:
        def row(tag: str, cells: tuple[str, ...]) -> str:
            sides = ["left"] * 3 + ["right"] * 3
            return "<tr>{}</tr>".format(
                "".join(
                    f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>'
                    for side, cell in zip(sides, cells, strict=True)
                )
            )

        body = "".join(row("td", cells) for cells in self._cells())
        head = row("th", _HEADINGS)
        return f"<table><thead>{head}</thead><tbody>{body}</tbody></table><p>{self._footer()}</p>"

    def _cells(self) -> list[tuple[str, ...]]:
        return [
            (path or "(model)", kind, ", ".join(map(str, shapes)), *(f"{n:,}" for n in counts))
            for path, kind, shapes, *counts in self.rows
        ]

    def _footer(self) -> str:
        return f"{self.parameters:,} parameters, {self.trainable:,} trainable; {self.flops:,} FLOPs"


def summary(model: Layer, /, *args: Any, depth: int | None = None, **kwargs: Any) -> Summary:
    """Each layer's output shapes, parameters, FLOPs and activations, without running anything.

    FLOPs are those of matrix products and convolutions, at two for each multiply-add. A layer's
    activations are its own output and those of the layers inside it, each counted once.

    Args:
        model: The model.
        *args: Its inputs, as arrays or `jax.ShapeDtypeStruct`s.
        depth: How many levels of layers to list; by default all.
        **kwargs: Further inputs.

    >>> nn.summary(nn.Sequential(nn.Linear(4, 3, key=jax.random.key(0))), jnd.zeros((2, 4)))
    Layer    Type        Output  Parameters  FLOPs  Activation bytes
    (model)  Sequential  (2, 3)          15     48                24
    0        Linear      (2, 3)          15     48                24
    15 parameters, 15 trainable; 48 FLOPs
    """
    if not isinstance(model, Layer):
        raise TypeError(f"nn.summary: model must be an nn.Layer, got {type(model).__name__}")
    deepest = math.inf if depth is None else as_int("depth", depth, 0)
    rows: list[Row] = []
    outputs: list[Any] = []

    def note(path: str, layer: Layer, run: Callable[[], Any]) -> Any:
        place, first = len(rows), len(outputs)
        output = run()
        # A `Remat` hands on the outputs of its layer as new arrays.
        is_own = not isinstance(layer, Remat)
        outputs.extend((x, is_own * x.size * x.dtype.itemsize) for x in _arrays(output))
        if path and path.count(".") >= deepest:
            return output
        held = sum({id(x): size for x, size in reversed(outputs[first:])}.values())
        with watching(layer, None):
            flops = _flops(jax.make_jaxpr(lambda: _arrays(run()))().jaxpr)
        shapes = tuple(tuple(x.shape) for x in _arrays(output))
        rows.insert(place, Row(path, type(layer).__name__, shapes, _weights(layer), flops, held))
        return output

    leaves, tree = jax.tree.flatten((model, args, kwargs))

    def trace(arrays: dict[int, Any]) -> None:
        model, args, kwargs = jax.tree.unflatten(tree, (dict(enumerate(leaves)) | arrays).values())
        with watching(model, note), unrolled():
            model(*args, **kwargs)

    jax.eval_shape(trace, {i: x for i, x in enumerate(leaves) if hasattr(x, "shape")})
    plain = jax.tree.map(
        lambda x: None if isinstance(x, QuantizedWeight) else x,
        model,
        is_leaf=lambda x: isinstance(x, QuantizedWeight),
    )
    trainable = sum(x.size for x in jax.tree.leaves(parameters(plain)))
    return Summary(tuple(rows), _weights(model), trainable, rows[0].flops)


def _arrays(tree: Any) -> list[Any]:
    return [x for x in jax.tree.leaves(tree) if hasattr(x, "shape")]


def _weights(layer: Layer) -> int:
    return sum(
        int(array.size)
        for route, array in arrays(layer)
        if route[-1] not in follow(layer, route[:-1])._structure.buffers
    )


def _flops(jaxpr: core.Jaxpr) -> int:
    total = 0
    for eqn in jaxpr.eqns:
        shapes = [getattr(v.aval, "shape", ()) for v in (*eqn.invars, *eqn.outvars)]
        if eqn.primitive.name == "dot_general":
            summed = eqn.params["dimension_numbers"][0][0]
            total += 2 * math.prod(shapes[2]) * math.prod(shapes[0][axis] for axis in summed)
        elif eqn.primitive.name == "conv_general_dilated":
            layouts = eqn.params["dimension_numbers"]
            # A transposed convolution applies its kernel once for each input position.
            transposed = max(eqn.params["lhs_dilation"]) > 1
            sizes, spec = (shapes[0], layouts[0]) if transposed else (shapes[2], layouts[2])
            total += 2 * math.prod(sizes) // max(sizes[spec[1]], 1) * math.prod(shapes[1])
        elif eqn.primitive is kernel_p:
            definition = jax.make_jaxpr(eqn.params["kernel"].plain)
            with as_called(eqn.params["precision"]):
                total += _flops(definition(*(v.aval for v in eqn.invars)).jaxpr)
        else:
            inner = list(map(_flops, inner_jaxprs(eqn)))
            if eqn.params.get("branches_platforms"):
                inner = inner[-1:]  # Count the portable branch; the native one is opaque.
            total += max(inner, default=0) * eqn.params.get("length", 1)
    return total
