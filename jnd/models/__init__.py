"""Image classifiers, fresh or with pretrained weights."""

from jnd._core.naming import publish as _publish
from jnd.models._classifier import Classifier
from jnd.models._preprocessing import Preprocessing
from jnd.models._pretrained import (
    pretrained,
    resnet18,
    resnet34,
    resnet50,
    resnet101,
    resnet152,
    vit,
)
from jnd.models._resnet import ResNet
from jnd.models._vit import ViT

__all__ = [
    "Classifier",
    "Preprocessing",
    "ResNet",
    "ViT",
    "pretrained",
    "resnet18",
    "resnet34",
    "resnet50",
    "resnet101",
    "resnet152",
    "vit",
]
_publish(globals())
