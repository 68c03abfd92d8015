"""From image files to a model's input."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
import numpy.typing as npt

from jnd import image, io
from jnd._core.array import Rank4
from jnd._core.errors import check_choice
from jnd._ops.image import IMAGENET_MEAN, IMAGENET_STD
from jnd.io._base.byte_reader import File
from jnd.models._hub.config import check_field

# In the order of Pillow's numbers for them, which the configs of `transformers` use.
_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
# A resized image of more pixels than this is made only where it is kept.
_MOST_PIXELS = 2**22
_CLIP = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
# What each of the image processors of transformers assumes of a field that its file leaves out.
_PROCESSORS: dict[str, dict[str, Any]] = {
    "ViT": {"size": 224, "resample": 2},
    "DeiT": {"size": 256, "do_center_crop": True},
    "ConvNext": {"size": 384, "crop_pct": 0.875},
    "Bit": {"size": 224, "do_center_crop": True, **_CLIP},
    "CLIP": {"size": 224, "do_center_crop": True, **_CLIP},
}
_USUAL_PROCESSOR = {"vit": "ViT", "resnet": "ConvNext", "dinov2": "Bit"}
_FIELDS: dict[str, tuple[Any, Any]] = {
    "do_resize": (bool, True),
    "resample": (Literal[0, 1, 2, 3, 4, 5], 3),
    "crop_pct": (float, 1.0),
    "do_center_crop": (bool, False),
    "do_rescale": (bool, True),
    "rescale_factor": (float, 1 / 255),
    "do_normalize": (bool, True),
    "image_mean": (float | tuple[float, float, float], 0.5),
    "image_std": (float | tuple[float, float, float], 0.5),
}


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """Resize, crop the centre and normalise. The defaults are the usual ones for ImageNet.

    Args:
        resize: The new length of the shorter side, or the new `(height, width)`, or None.
        crop: The `(height, width)` of the result, or None to keep the whole.
        filter: One of Pillow's filters.
        mean: Subtracted from each channel, whose values run from 0 to 1.
        std: What each channel is then divided by.
        floor_margin: Whether half of an odd margin is rounded down, as in transformers, rather
            than to an even number, as in torchvision and timm.
        white: What the brightest level becomes, in place of 1, before `mean` is subtracted.

    >>> io.save_image("photo.png", np.zeros((3, 60, 90)))
    >>> jnd.models.Preprocessing(resize=40, crop=(32, 32))("photo.png").shape
    (1, 3, 32, 32)
    """

    resize: int | tuple[int, int] | None = 256
    crop: tuple[int, int] | None = (224, 224)
    filter: str = "bilinear"
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    floor_margin: bool = False
    white: float = 1.0

    def __post_init__(self) -> None:
        check_choice("filter", self.filter, _FILTERS)

    def __call__(self, *images: File) -> Rank4:
        """These image files as one batch."""
        if not images:
            raise TypeError("preprocess takes one or more image files")
        pixels = [self._pixels(x) for x in images]
        if len(sizes := {x.shape[1:] for x in pixels}) > 1:
            raise ValueError(
                f"this preprocessing leaves the images with unequal sizes, {sorted(sizes)}, so "
                "they make no batch. Pass them one at a time"
            )
        return image.normalize(np.stack(pixels), self.mean, self.std)

    def _pixels(self, file: File) -> npt.NDArray[np.float32]:
        from PIL import Image

        # Pillow itself resizes: compiled code would compile again for each size of photo.
        levels = np.rint(np.asarray(io.load_image(file)) * 255).astype(np.uint8)
        old = levels.shape[1:]
        size = self.resize or old
        if isinstance(size, int):
            size = (size * old[0] // min(old), size * old[1] // min(old))
        height, width = self.crop or size
        halves = ((size[0] - height) / 2, (size[1] - width) / 2)
        top, left = (math.floor(half) if self.floor_margin else round(half) for half in halves)
        picture, how = Image.fromarray(np.moveaxis(levels, 0, 2)), _FILTERS.index(self.filter)
        made = np.array([0, 0, size[1], size[0]])
        if math.prod(size) > _MOST_PIXELS:
            made = np.clip([left, top, left + width, top + height], 0, np.tile(made[2:], 2))
        x, y, right, bottom = made.tolist()
        source = made * np.tile(old[::-1], 2) / np.tile(size[::-1], 2)
        picture = picture.resize((right - x, bottom - y), how, tuple(source.tolist()))
        picture = picture.crop((left - x, top - y, left - x + width, top - y + height))
        return np.moveaxis(np.asarray(picture, np.float32), 2, 0) / np.float32(255 / self.white)

    @classmethod
    def _from_timm(cls, config: Mapping[str, Any]) -> Self:
        mode, share = config.get("crop_mode", "center"), config.get("crop_pct", 0.875)
        check_choice("crop_mode", mode, ("center", "squash"))
        check_field("crop_pct", share, float)
        check_field("input_size", config["input_size"], tuple[Literal[3], int, int])
        for name in ("mean", "std"):
            check_field(name, config[name], tuple[float, float, float])
        _, height, width = config["input_size"]
        scaled = (int(height / share), int(width / share))
        resize = scaled[0] if mode == "center" and height == width else scaled
        statistics = tuple(config["mean"]), tuple(config["std"])
        return cls(resize, (height, width), config["interpolation"], *statistics)

    @classmethod
    def _from_transformers(cls, config: Mapping[str, Any], model_type: str) -> Self:
        named = config.get("image_processor_type") or config.get("feature_extractor_type")
        kind = re.sub(
            "(ImageProcessor|FeatureExtractor).*",
            "",
            named or _USUAL_PROCESSOR.get(model_type, "ViT"),
        )
        check_choice("image_processor_type", kind, tuple(_PROCESSORS))
        given = {name: usual for name, (_, usual) in _FIELDS.items()} | {"crop_size": 224}
        given |= _PROCESSORS[kind] | {k: v for k, v in config.items() if v is not None}
        for name, value in given.items():
            if name in _FIELDS:
                check_field(name, value, _FIELDS[name][0])
            elif name.startswith("do_") and name != "do_convert_rgb" and value:
                raise ValueError(f"{name!r:.80} is not supported")
        resize: Any = _size("size", given["size"], square=kind in ("ViT", "DeiT"))
        crop: Any = (
            _size("crop_size", given["crop_size"], True) if given["do_center_crop"] else None
        )
        if not given["do_resize"]:
            resize = None
        elif kind == "ConvNext":  # This processor crops on its own, for sizes below 384.
            if crop or not isinstance(resize, int):
                raise ValueError("ConvNext's processor takes one size, and no do_center_crop")
            crop = (resize, resize)
            resize = int(resize / given["crop_pct"]) if resize < 384 else crop
        elif isinstance(resize, tuple):
            crop = crop or resize
        statistics = (given["image_mean"], given["image_std"]) if given["do_normalize"] else (0, 1)
        mean, std = (tuple(np.broadcast_to(x, 3).tolist()) for x in statistics)
        white = 255 * (given["rescale_factor"] if given["do_rescale"] else 1)
        floor = given.get("floor_margin", True) is not False
        return cls(resize, crop, _FILTERS[given["resample"]], mean, std, floor, white)

    def _to_transformers(self) -> dict[str, Any]:
        def size(value: int | tuple[int, int]) -> dict[str, int]:
            names = ("shortest_edge",) if isinstance(value, int) else ("height", "width")
            return dict(zip(names, np.ravel(value).tolist(), strict=True))

        return {
            "image_processor_type": "BitImageProcessor",
            "do_resize": self.resize is not None,
            "size": size(self.resize or 224),
            "resample": _FILTERS.index(self.filter),
            "do_center_crop": self.crop is not None,
            "crop_size": size(self.crop or (224, 224)),
            "rescale_factor": self.white / 255,
            "image_mean": self.mean,
            "image_std": self.std,
            "floor_margin": self.floor_margin,
        }


def _size(name: str, value: Any, square: bool) -> int | tuple[int, int]:
    """A size of transformers, as a shorter side or `(height, width)`."""
    if isinstance(value, Mapping):
        sides = {side: n for side, n in value.items() if n is not None}
        if sides.keys() not in ({"shortest_edge"}, {"height", "width"}):
            raise ValueError(
                f"{name} must have shortest_edge, or height and width, got {value!r:.80}"
            )
        value, square = sides.get("shortest_edge") or (sides["height"], sides["width"]), False
    check_field(name, value, int | tuple[int, int])
    if isinstance(value, int):
        return (value, value) if square else value
    return value[0], value[1]
