"""Reading and writing arrays, checkpoints, images and saved models, without torch."""

from jnd.io._errors import LoadError, UnsupportedOps
from jnd.io._folder import ImageFolder
from jnd.io._image import load_image, save_image
from jnd.io._limits import Limits
from jnd.io._load import ArrayInfo, inspect, load
from jnd.io._model import load_model, register_op
from jnd.io._placeholder import Placeholder
from jnd.io._save import save

__all__ = [
    "ArrayInfo",
    "ImageFolder",
    "Limits",
    "LoadError",
    "Placeholder",
    "UnsupportedOps",
    "inspect",
    "load",
    "load_image",
    "load_model",
    "register_op",
    "save",
    "save_image",
]
