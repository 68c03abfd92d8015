"""Preparing, augmenting and drawing images, `(C, H, W)` or `(N, C, H, W)`; and ops on boxes."""

from jnd._core.docstrings import describe_arguments as _describe_arguments
from jnd._ops import argument_texts as _texts
from jnd._ops.augment import color_jitter, random_affine, random_erasing, random_resized_crop
from jnd._ops.boxes import nms, roi_align
from jnd._ops.image import (
    center_crop,
    imagenet_normalize,
    normalize,
    random_crop,
    random_flip,
    resize,
)
from jnd._ops.mix import cutmix, mixup
from jnd._ops.show import show

__all__ = [
    "center_crop",
    "color_jitter",
    "cutmix",
    "imagenet_normalize",
    "mixup",
    "nms",
    "normalize",
    "random_affine",
    "random_crop",
    "random_erasing",
    "random_flip",
    "random_resized_crop",
    "resize",
    "roi_align",
    "show",
]
_describe_arguments(globals(), _texts.IMAGE, _texts.REDUCING)
