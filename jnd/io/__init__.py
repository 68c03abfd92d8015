"""Reading and writing arrays, checkpoints and images, without torch."""

from jnd.io._errors import LoadError
from jnd.io._limits import Limits
from jnd.io._load import load

__all__ = ["Limits", "LoadError", "load"]
