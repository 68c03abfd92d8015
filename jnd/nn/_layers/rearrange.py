"""Layers that reshape, resize or compare, and hold no weights."""

from collections.abc import Sequence

from jnd._core.array import ArrayLike, NDArray, raw
from jnd._core.errors import as_axis
from jnd._ops.shaping import flatten, reshape
from jnd.nn import functional as F
from jnd.nn._base.context import Context
from jnd.nn._base.function_layer import AnyResult, Applied, SameRank
from jnd.nn.functional._arguments import Ints


class Flatten(Applied):
    """Merge the axes from `start_dim` to `end_dim`: by default, all but the batch."""

    start_dim: int = 1
    end_dim: int = -1

    def __call__(self, x: ArrayLike, ctx: Context | None = None) -> NDArray:
        return flatten(x, self.start_dim, self.end_dim)


class Unflatten(Applied):
    """Split the axis `dim` into several. One of their lengths may be -1."""

    dim: int
    unflattened_size: Sequence[int]

    def __call__(self, x: ArrayLike, ctx: Context | None = None) -> NDArray:
        shape = raw(x).shape
        axis = as_axis("dim", self.dim, len(shape))
        return reshape(x, (*shape[:axis], *self.unflattened_size, *shape[axis + 1 :]))


class Upsample(SameRank, function=F.interpolate):
    """`F.interpolate` as a layer."""

    size: Ints | None = None
    scale_factor: float | Sequence[float] | None = None
    mode: str = "nearest"
    align_corners: bool | None = None
    recompute_scale_factor: bool | None = None


class PixelShuffle(SameRank, function=F.pixel_shuffle):
    """`F.pixel_shuffle` as a layer."""

    upscale_factor: int


class PixelUnshuffle(SameRank, function=F.pixel_unshuffle):
    """`F.pixel_unshuffle` as a layer."""

    downscale_factor: int


class ChannelShuffle(SameRank, function=F.channel_shuffle):
    """`F.channel_shuffle` as a layer."""

    groups: int


class Unfold(AnyResult, function=F.unfold):
    """`F.unfold` as a layer."""

    kernel_size: Ints
    dilation: Ints = 1
    padding: Ints = 0
    stride: Ints = 1


class Fold(AnyResult, function=F.fold):
    """`F.fold` as a layer."""

    output_size: Ints
    kernel_size: Ints
    dilation: Ints = 1
    padding: Ints = 0
    stride: Ints = 1


class _Comparison(Applied):
    def __call__(self, x1: ArrayLike, x2: ArrayLike, ctx: Context | None = None) -> NDArray:
        y: NDArray = self._apply(x1, x2)
        return y


class CosineSimilarity(_Comparison, function=F.cosine_similarity):
    """`F.cosine_similarity` as a layer."""

    dim: int = 1
    eps: float = 1e-8


class PairwiseDistance(_Comparison, function=F.pairwise_distance):
    """`F.pairwise_distance` as a layer."""

    p: float = 2.0
    eps: float = 1e-6
    keepdim: bool = False
