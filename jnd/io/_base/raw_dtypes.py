"""Arrays of a dtype that JAX lacks, such as float4, whose bytes are kept as they are."""

import numpy as np

from jnd._core.dtypes import DType


def raw_dtype(name: str, size: int = 1) -> DType:
    """A NumPy dtype of `size` bytes, whose one field has the name that the file gives the dtype."""
    return np.dtype([(name, f"u{size}")])
