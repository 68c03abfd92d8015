"""Reading and writing arrays, checkpoints, images, audio and saved models, without torch."""

from jnd._core.naming import publish as _publish
from jnd.io._audio import load_audio
from jnd.io._base.errors import LoadError, UnsupportedOps
from jnd.io._base.limits import Limits
from jnd.io._base.placeholder import Placeholder
from jnd.io._image import load_image, save_image
from jnd.io._image_folder import ImageFolder
from jnd.io._load import ArrayInfo, inspect, load
from jnd.io._load_model import load_model, register_op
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
    "load_audio",
    "load_image",
    "load_model",
    "register_op",
    "save",
    "save_image",
]
_publish(globals())
