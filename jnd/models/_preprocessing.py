"""From image files to a model's input."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from jnd import image, io
from jnd._core.array import Rank4
from jnd._core.errors import check_choice
from jnd._ops.image import IMAGENET_MEAN, IMAGENET_STD
from jnd.io._base.byte_reader import File

# In the order of Pillow's numbers for them, which the configs of `transformers` use.
_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """Resize, crop the centre and normalise. The defaults are the usual ones for ImageNet.

    Attributes:
        resize: The new length of the shorter side, or the new `(height, width)`.
        crop: The `(height, width)` of the result.
        filter: One of Pillow's filters.
        mean: Subtracted from each channel, whose values run from 0 to 1.
        std: What each channel is then divided by.
        floor_margin: Whether half of an odd margin is rounded down, as in transformers, rather
            than to an even number, as in torchvision and timm.
    """

    resize: int | tuple[int, int] = 256
    crop: tuple[int, int] = (224, 224)
    filter: str = "bilinear"
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    floor_margin: bool = False

    def __post_init__(self) -> None:
        check_choice("filter", self.filter, _FILTERS)

    def __call__(self, *images: File) -> Rank4:
        """These image files as one batch."""
        if not images:
            raise TypeError("preprocess takes one or more image files")
        return image.normalize(np.stack([self._pixels(x) for x in images]), self.mean, self.std)

    def _pixels(self, file: File) -> npt.NDArray[np.float32]:
        from PIL import Image

        # Pillow itself resizes: compiled code would compile again for each size of photo.
        levels = np.rint(np.asarray(io.load_image(file)) * 255).astype(np.uint8)
        old, size = levels.shape[1:], self.resize
        if isinstance(size, int):
            size = (size * old[0] // min(old), size * old[1] // min(old))
        picture = Image.fromarray(np.moveaxis(levels, 0, 2))
        picture = picture.resize(size[::-1], _FILTERS.index(self.filter))
        halves = [(n - m) / 2 for n, m in zip(size, self.crop, strict=True)]
        top, left = (math.floor(half) if self.floor_margin else round(half) for half in halves)
        picture = picture.crop((left, top, left + self.crop[1], top + self.crop[0]))
        return np.moveaxis(np.asarray(picture, np.float32), 2, 0) / np.float32(255)

    @classmethod
    def _from_timm(cls, config: Mapping[str, Any]) -> Self:
        mode = config.get("crop_mode", "center")
        check_choice("crop_mode", mode, ("center", "squash"))
        _, height, width = config["input_size"]
        share = config.get("crop_pct", 0.875)
        scaled = (int(height / share), int(width / share))
        resize = scaled[0] if mode == "center" and height == width else scaled
        statistics = tuple(config["mean"]), tuple(config["std"])
        return cls(resize, (height, width), config["interpolation"], *statistics)

    @classmethod
    def _from_transformers(cls, config: Mapping[str, Any]) -> Self:
        size = config["size"]
        if isinstance(size, Mapping):
            size = size.get("shortest_edge") or (size["height"], size["width"])
        resize = crop = (size, size) if isinstance(size, int) else size
        # ResNets use the processor of ConvNeXt, which crops only below 384.
        if config.get("crop_pct") and crop[0] < 384:
            resize = int(crop[0] / config["crop_pct"])
        if config.get("do_center_crop") or not config.get("do_normalize", True):
            raise ValueError("do_center_crop=True and do_normalize=False are not supported")
        statistics = tuple(config["image_mean"]), tuple(config["image_std"])
        return cls(
            resize, crop, _FILTERS[config.get("resample", 2)], *statistics, floor_margin=True
        )
