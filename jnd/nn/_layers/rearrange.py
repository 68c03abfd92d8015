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
    """Merge a run of axes into one: by default, all but the batch.

    Args:
        start_dim: The first axis of the run.
        end_dim: Its last.

    >>> nn.Flatten()(jnd.ones((2, 3, 4, 5))).shape
    (2, 60)
    """

    start_dim: int = 1
    end_dim: int = -1

    def __call__(self, x: ArrayLike, ctx: Context | None = None) -> NDArray:
        return flatten(x, self.start_dim, self.end_dim)


class Unflatten(Applied):
    """Split one axis into several.

    Args:
        dim: The axis.
        unflattened_size: The lengths that take its place. One of them may be -1, for the rest.

    >>> nn.Unflatten(1, (3, -1))(jnd.ones((2, 12))).shape
    (2, 3, 4)
    """

    dim: int
    unflattened_size: Sequence[int]

    def __call__(self, x: ArrayLike, ctx: Context | None = None) -> NDArray:
        shape = raw(x).shape
        axis = as_axis("dim", self.dim, len(shape))
        return reshape(x, (*shape[:axis], *self.unflattened_size, *shape[axis + 1 :]))


class Upsample(SameRank, function=F.interpolate):
    """This is `F.interpolate` as a layer."""

    size: Ints | None = None
    scale_factor: float | Sequence[float] | None = None
    mode: str = "nearest"
    align_corners: bool | None = None
    recompute_scale_factor: bool | None = None


class PixelShuffle(SameRank, function=F.pixel_shuffle):
    """This is `F.pixel_shuffle` as a layer."""

    upscale_factor: int


class PixelUnshuffle(SameRank, function=F.pixel_unshuffle):
    """This is `F.pixel_unshuffle` as a layer."""

    downscale_factor: int


class ChannelShuffle(SameRank, function=F.channel_shuffle):
    """This is `F.channel_shuffle` as a layer."""

    groups: int


class Unfold(AnyResult, function=F.unfold):
    """This is `F.unfold` as a layer."""

    kernel_size: Ints
    dilation: Ints = 1
    padding: Ints = 0
    stride: Ints = 1


class Fold(AnyResult, function=F.fold):
    """This is `F.fold` as a layer."""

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
    """This is `F.cosine_similarity` as a layer."""

    dim: int = 1
    eps: float = 1e-8


class PairwiseDistance(_Comparison, function=F.pairwise_distance):
    """This is `F.pairwise_distance` as a layer."""

    p: float = 2.0
    eps: float = 1e-6
    keepdim: bool = False
