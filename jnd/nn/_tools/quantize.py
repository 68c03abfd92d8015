"""Weights of 8 or 4 bits."""

from jnd._core.array import NDArray, wrap
from jnd._core.dtypes import is_floating
from jnd._core.errors import printable
from jnd._kernels.quantized import QuantizedWeight, quantized
from jnd.nn._base.attribute_roles import Route
from jnd.nn._base.layer import L, Layer
from jnd.nn._base.pytree import arrays, follow, path_of, with_child_at
from jnd.nn._tools.paths import declared, find, is_child, own_place


def quantize(model: L, *globs: str, bits: int) -> L:
    """`model` with the weights of its linear layers and embeddings rounded to 8 or 4 bits.

    Each 32 weights of a row share a scale, so a weight takes 8.5 or 4.5 bits. An embedding's table,
    and a head that is tied to it, stay at 8. The result is called like any model. Gradients reach
    its inputs, but the rounded weights cannot be trained: add adapters with `nn.lora`.

    Args:
        model: The model.
        *globs: Paths or globs of layers or of their weights. With none, the whole model.
        bits: 8 or 4.

    >>> model = nn.Linear(64, 32, key=jax.random.key(0))
    >>> small = nn.quantize(model, bits=4)
    >>> small(jnd.ones((2, 64))).shape, model.weight.nbytes, small.weight.nbytes
    ((2, 32), 8192, 1152)
    """
    for route, width in widths(model, globs, bits).items():
        model = with_child_at(
            model, route, rounded(path_of(model, route), follow(model, route), width)
        )
    return model


def dequantize(model: L) -> L:
    """The plain model, with the values that a quantised one's weights stand for.

    Args:
        model: A model from `nn.quantize`.

    >>> small = nn.quantize(nn.Linear(64, 32, key=jax.random.key(0)), bits=8)
    >>> nn.dequantize(small).weight.nbytes
    8192
    """
    _check_layer("dequantize", model)
    for route, weight in list(arrays(model)):
        if isinstance(weight, QuantizedWeight):
            model = with_child_at(model, route, wrap(weight.data))
    return model


def widths(model: Layer, globs: tuple[str, ...], bits: int) -> dict[Route, int]:
    """The bits that `quantize` gives each weight. The model may hold shapes in place of arrays."""
    _check_layer("quantize", model)
    if type(bits) is not int or bits not in (4, 8):
        raise ValueError(f"nn.quantize: bits must be 8 or 4, got bits={bits!r}")
    tables = list(declared(model, lambda layer: layer._tables()))
    places = [*declared(model, lambda layer: layer._linear_weights()), *tables]
    places = [route for route in places if _is_matrix(follow(model, route))]
    chosen = []
    for glob in globs or [""]:
        starts = find(model, glob, is_child).values()
        found = [r for r in places if any(r[: len(start)] == start for start in starts)]
        if not found:
            subject = f"{glob!r} names" if glob else "the model has"
            raise ValueError(f"nn.quantize: {subject} no weight of a linear layer or an embedding")
        chosen += [own_place(model, route) for route in found]
    wide = {own_place(model, route) for route in tables}
    return {route: 8 if route in wide else bits for route in chosen}


def rounded(name: str, weight: NDArray, bits: int) -> QuantizedWeight:
    """One weight, quantised."""
    if isinstance(weight, QuantizedWeight) and weight.layout.bits == bits:
        return weight
    try:
        return quantized(weight.data, bits)
    except ValueError as error:
        raise ValueError(f"nn.quantize: cannot take {printable(name)}: {error}") from None


def _is_matrix(x: object) -> bool:
    """A stack of them counts, as in `nn.Scan`."""
    return isinstance(x, NDArray) and len(x.shape) > 1 and is_floating(x.dtype) and 0 not in x.shape


def _check_layer(name: str, model: object) -> None:
    if not isinstance(model, Layer):
        raise TypeError(f"nn.{name}: model must be an nn.Layer, got {type(model).__name__}")
