"""Arrays as text and, through treescope, as pictures."""

import html
from typing import Any

import jax
import numpy as np

# The most elements to draw, and to draw along one axis. The rest are cut from the middle.
_MOST_CELLS, _LONGEST_AXIS = 4000, 128
# Up to this size the numbers are shown as well.
_READABLE = 100


def array_repr(data: Any) -> str:
    """The `repr` of an `NDArray` that holds `data`, which a tree map may have made anything."""
    if not isinstance(data, jax.Array | np.ndarray):
        return f"NDArray({data!r})"
    values = _obstacle(data) or np.array2string(np.asarray(data), separator=", ", prefix="NDArray(")
    return f"NDArray({values}, {_facts(data)})"


def array_html(data: Any) -> str | None:
    """The shape, the dtype and a picture of the values, or None where the text says it all."""
    if not isinstance(data, jax.Array) or _obstacle(data) or data.size < 2:
        return None
    import treescope

    text = array_repr(data) if data.size <= _READABLE else f"NDArray({_facts(data)})"
    # On a CPU this is a view, and cutting it down compiles nothing.
    on_cpu = next(iter(data.devices())).platform == "cpu"
    values: Any = np.asarray(data) if on_cpu else data
    if data.dtype.kind == "c":
        values, text = abs(values), f"{text}\nmagnitudes:"
    picture = treescope.render_array(
        values,
        truncate=True,
        maximum_size=_MOST_CELLS,
        cutoff_size_per_axis=_LONGEST_AXIS,
        pixels_per_cell=14 if data.size <= _READABLE else 7,
    )
    return f'<pre style="font-family:monospace">{html.escape(text)}</pre>{picture._repr_html_()}'


def _facts(data: Any) -> str:
    return f"shape={data.shape}, rank={data.ndim}, dtype={data.dtype}"


def _obstacle(data: Any) -> str | None:
    """Why the values cannot be read, if they cannot."""
    if isinstance(data, jax.core.Tracer):
        return "<traced>"
    if isinstance(data, jax.Array):
        if data.is_deleted():
            return "<donated or deleted>"
        if not (data.is_fully_addressable or data.is_fully_replicated):
            return "<spread over processes>"
    return None
