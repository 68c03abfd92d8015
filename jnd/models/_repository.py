"""Finding weights and their configs: in a file, a folder or a Hugging Face repository."""

import json
import os
import re
from pathlib import Path
from typing import Any, TypeAlias

from jnd import io

Weights: TypeAlias = str | os.PathLike[str]

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.pt)(?<!\.pth)(?<!\.bin)(?<!\.safetensors)")


class Repository:
    """The files that go with some weights."""

    def __init__(self, source: Weights) -> None:
        self.name = os.fspath(source)
        self._path = Path(source).expanduser()
        self._remote = not self._path.exists()
        if self._remote and not (isinstance(source, str) and _REPOSITORY.fullmatch(source)):
            raise FileNotFoundError(
                f"there is no file or folder {self.name!r}, and it is not the name of a "
                'Hugging Face repository, such as "timm/resnet18.a1_in1k"'
            )

    def config(self, name: str = "config.json") -> dict[str, Any]:
        """A JSON file of settings. Weights that come alone have none."""
        path = self._find(name, required=self._remote)
        if path is None:
            return {}
        try:
            return dict(json.loads(path.read_text("utf-8-sig")))
        except (ValueError, TypeError) as error:
            raise io.LoadError(f"{path}: it is not a JSON object: {error}") from None

    def state(self) -> Any:
        """The contents of the weights file."""
        if self._path.is_file():
            return io.load(self._path)
        first, second = _WEIGHT_FILES
        path = self._find(first, required=False) or self._find(second, required=False)
        if path is None:
            raise FileNotFoundError(f"could not get {first} or {second} from {self.name!r}")
        return io.load(path)

    def _find(self, name: str, required: bool) -> Path | None:
        if self._remote:
            return self._download(name, required)
        if self._path.is_file() and self._path.name not in _WEIGHT_FILES:
            return None  # A config beside it may well belong to something else.
        path = (self._path if self._path.is_dir() else self._path.parent) / name
        return path if path.is_file() else None

    def _download(self, name: str, required: bool) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, name))
        except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
            if not required and isinstance(error, errors.EntryNotFoundError):
                return None
            raise FileNotFoundError(
                f"could not get {name} from {self.name!r} on Hugging Face, and there is no such "
                f"local path. Check the name and the connection ({type(error).__name__})"
            ) from error
