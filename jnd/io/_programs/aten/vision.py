"""torchvision's ops."""

from typing import Any

import numpy as np
from jax import Array

from jnd._ops import boxes
from jnd.io._programs.aten.table import aten
from jnd.nn import functional as F


@aten("torchvision::nms")
def _nms(dets: Array, scores: Array, iou_threshold: float) -> Any:
    np.asarray(scores)  # Raises under jit, since the result's length depends on the values.
    return boxes.nms(dets, scores, iou_threshold)


@aten("torchvision::roi_align")
def _roi_align(input: Array, rois: Array, scale: float, height: int, width: int, *rest: Any) -> Any:
    return boxes.roi_align(input, rois, (height, width), scale, *rest)


@aten("torchvision::deform_conv2d")
def _deform_conv2d(
    input: Array, weight: Array, offset: Array, mask: Array, bias: Array, *settings: Any
) -> Any:
    """After the stride, the padding and the dilation come two counts of groups, and `use_mask`."""
    window = settings[0:2], settings[2:4], settings[4:6]
    return F.deform_conv2d(input, offset, weight, bias, *window, mask if settings[8] else None)
