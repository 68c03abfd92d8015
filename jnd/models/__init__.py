"""Models of text and of images, fresh or pretrained, and generating text with them."""

from jnd._core.naming import publish as _publish
from jnd.models._bert import Bert, BertConfig
from jnd.models._classifier import Classifier
from jnd.models._dinov2 import Dinov2, Dinov2Config
from jnd.models._generate import generate, stream
from jnd.models._gpt2 import GPT2, GPT2Config
from jnd.models._language_model import LanguageModel
from jnd.models._llama import Llama, LlamaConfig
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
    "GPT2",
    "Bert",
    "BertConfig",
    "Classifier",
    "Dinov2",
    "Dinov2Config",
    "GPT2Config",
    "LanguageModel",
    "Llama",
    "LlamaConfig",
    "Preprocessing",
    "ResNet",
    "ViT",
    "generate",
    "pretrained",
    "resnet18",
    "resnet34",
    "resnet50",
    "resnet101",
    "resnet152",
    "stream",
    "vit",
]
_publish(globals())
