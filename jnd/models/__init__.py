"""Models of text, images and speech, fresh or pretrained, and what is done with them."""

from jnd._core.naming import publish as _publish
from jnd.models._embed import embed
from jnd.models._families.bert import Bert, BertConfig
from jnd.models._families.dinov2 import Dinov2, Dinov2Config
from jnd.models._families.distilbert import DistilBert, DistilBertConfig
from jnd.models._families.gpt2 import GPT2, GPT2Config
from jnd.models._families.llama import Llama, LlamaConfig
from jnd.models._families.mixtral import Mixtral, MixtralConfig
from jnd.models._families.resnet import ResNet, ResNetConfig
from jnd.models._families.t5 import T5, T5Config
from jnd.models._families.vit import ViT, ViTConfig
from jnd.models._families.whisper import Whisper, WhisperConfig
from jnd.models._generation.generate import Generation, generate, stream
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
from jnd.models._transcribe import transcribe

__all__ = [
    "GPT2",
    "T5",
    "Bert",
    "BertConfig",
    "Classifier",
    "Config",
    "Dinov2",
    "Dinov2Config",
    "DistilBert",
    "DistilBertConfig",
    "GPT2Config",
    "Generation",
    "LanguageModel",
    "Llama",
    "LlamaConfig",
    "Mixtral",
    "MixtralConfig",
    "Model",
    "Preprocessing",
    "ResNet",
    "ResNetConfig",
    "T5Config",
    "ViT",
    "ViTConfig",
    "Whisper",
    "WhisperConfig",
    "embed",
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
    "transcribe",
    "vit",
]
_publish(globals())
