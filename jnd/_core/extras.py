"""Importing what only an extra installs."""

import importlib
from typing import Any


def pyplot() -> Any:
    """Matplotlib's `pyplot`, or an error that says how to get it."""
    try:
        return importlib.import_module("matplotlib.pyplot")
    except ImportError as error:
        raise ImportError(
            "drawing needs Matplotlib: run `pip install matplotlib`, "
            'or in a clone of jnd `pip install ".[plot]"`'
        ) from error


def text_library(name: str) -> Any:
    """A module of `tokenizers` or Jinja, or an error that says how to get it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            "working with text needs two more packages: run `pip install tokenizers jinja2`, "
            'or in a clone of jnd `pip install ".[text]"`'
        ) from error


def audio_library(name: str) -> Any:
    """`soundfile` or `soxr`, or an error that says how to get it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            "working with audio needs two more packages: run `pip install soundfile soxr`, "
            'or in a clone of jnd `pip install ".[audio]"`'
        ) from error
