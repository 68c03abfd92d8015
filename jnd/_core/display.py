"""Arrays as text."""

from typing import Any

import jax
import numpy as np


def array_repr(data: Any) -> str:
    """The `repr` of an `NDArray` that holds `data`, which a tree map may have made anything."""
    if not isinstance(data, jax.Array | np.ndarray):
        return f"NDArray({data!r})"
    facts = f"shape={data.shape}, rank={data.ndim}, dtype={data.dtype}"
    if isinstance(data, jax.core.Tracer):
        return f"NDArray(<traced>, {facts})"
    if isinstance(data, jax.Array):
        if data.is_deleted():
            return f"NDArray(<donated or deleted>, {facts})"
        if not (data.is_fully_addressable or data.is_fully_replicated):
            return f"NDArray(<spread over processes>, {facts})"
    values = np.array2string(np.asarray(data), separator=", ", prefix="NDArray(")
    return f"NDArray({values}, {facts})"
