"""A functional tensor toolkit on JAX, with PyTorch's numbers and files."""

from jnd._core.array import ArrayLike, NDArray, Rank0, Rank1, Rank2, Rank3, Rank4, Rank5
from jnd._core.bounds import checked
from jnd._core.op import op
from jnd._core.shape import Shape
from jnd._kernels.allocator import tune_cpu

__version__ = "0.1.0"

__all__ = [
    "ArrayLike",
    "NDArray",
    "Rank0",
    "Rank1",
    "Rank2",
    "Rank3",
    "Rank4",
    "Rank5",
    "Shape",
    "checked",
    "op",
    "tune_cpu",
]
