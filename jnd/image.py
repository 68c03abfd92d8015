"""Preparing and drawing images, which are `(C, H, W)` or, in a batch, `(N, C, H, W)`."""

from jnd._ops.image import (
    center_crop,
    imagenet_normalize,
    normalize,
    random_crop,
    random_flip,
    resize,
)
from jnd._ops.show import show

__all__ = [
    "center_crop",
    "imagenet_normalize",
    "normalize",
    "random_crop",
    "random_flip",
    "resize",
    "show",
]
