"""What the image classifiers have in common."""

from collections.abc import Mapping
from typing import Any

import jax

from jnd import nn
from jnd._core.array import Rank4
from jnd.io._base.byte_reader import File
from jnd.models._inputs.images import Preprocessing


class Classifier(nn.Layer):
    """A model from a batch of images to logits, which knows how its images are prepared."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        self.preprocessing = preprocessing
        self._labels: tuple[str, ...] | None = None

    @property
    def labels(self) -> tuple[str, ...] | None:
        """The names of the classes, if the weights came with them."""
        return self._labels

    def preprocess(self, *images: File) -> Rank4:
        """The model's input for these image files, as one batch."""
        return self.preprocessing(*images)


def last_layer(shapes: Mapping[str, tuple[int, ...]], key: jax.Array) -> dict[str, Any]:
    """A new `fc`, drawn as any linear layer is."""
    if "fc.weight" not in shapes:
        return {}
    classes, width = shapes["fc.weight"]
    return {f"fc.{k}": x for k, x in nn.state_dict(nn.Linear(width, classes, key=key)).items()}
