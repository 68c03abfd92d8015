"""Models of text and of images, fresh or pretrained, and generating text with them."""

from jnd._core.naming import publish as _publish
from jnd.models._families.bert import Bert, BertConfig
from jnd.models._families.dinov2 import Dinov2, Dinov2Config
from jnd.models._families.gpt2 import GPT2, GPT2Config
from jnd.models._families.llama import Llama, LlamaConfig
from jnd.models._families.resnet import ResNet, ResNetConfig
from jnd.models._families.vit import ViT, ViTConfig
from jnd.models._generation.generate import generate, stream
from jnd.models._hub.adapters import load_adapter, save_adapter
from jnd.models._hub.config import Config
from jnd.models._hub.pretrained import (
    pretrained,
    resnet18,
    resnet34,
    resnet50,
    resnet101,
    resnet152,
    vit,
)
from jnd.models._image_classifier import Classifier
from jnd.models._inputs.images import Preprocessing
from jnd.models._language_model import LanguageModel
from jnd.models._model import Model, register

__all__ = [
    "GPT2",
    "Bert",
    "BertConfig",
    "Classifier",
    "Config",
    "Dinov2",
    "Dinov2Config",
    "GPT2Config",
    "LanguageModel",
    "Llama",
    "LlamaConfig",
    "Model",
    "Preprocessing",
    "ResNet",
    "ResNetConfig",
    "ViT",
    "ViTConfig",
    "generate",
    "load_adapter",
    "pretrained",
    "register",
    "resnet18",
    "resnet34",
    "resnet50",
    "resnet101",
    "resnet152",
    "save_adapter",
    "stream",
    "vit",
]
_publish(globals())
