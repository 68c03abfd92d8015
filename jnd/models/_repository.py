"""Finding weights and their configs: in a file, a folder or a Hugging Face repository."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from jnd import io

Weights: TypeAlias = str | os.PathLike[str]

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_WEIGHT_FILES = (WEIGHTS, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.pt)(?<!\.pth)(?<!\.bin)(?<!\.safetensors)")
# What a hub or a mirror of one answers when asked for a file that it does not offer.
_NOT_OFFERED = (401, 403, 404)


class Repository:
    """The files that go with some weights."""

    def __init__(self, source: Weights, revision: str | None = None) -> None:
        self.name = os.fspath(source)
        self._path = Path(source).expanduser()
        self._remote = not self._path.exists()
        self._revision, self._reachable = revision, True
        if self._remote and not (isinstance(source, str) and _REPOSITORY.fullmatch(source)):
            raise FileNotFoundError(
                f"there is no file or folder {self.name!r}, and it is not the name of a "
                'Hugging Face repository with its owner, such as "timm/resnet18.a1_in1k"'
            )
        if revision is not None and not self._remote:
            raise ValueError(
                f"revision= is for a Hugging Face repository, and {self.name!r} is a path"
            )

    def config(self, name: str = "config.json") -> dict[str, Any]:
        """A JSON file of settings. Weights that come alone have none."""
        path = self._find(name)
        if path is None and self._remote:
            at = f" at revision {self._revision!r}" if self._revision else ""
            raise FileNotFoundError(
                f"Hugging Face offers no {name} for {self.name!r}{at}, and there is no such local "
                "path. Check the name; a private or gated model needs `hf auth login`"
            )
        return {} if path is None else parse_json(path.read_bytes(), path)

    def optional(self, names: Iterable[str]) -> dict[str, bytes]:
        """The contents of those of the files that can be had."""
        found = {}
        for name in names:
            with suppress(ConnectionError):
                if (path := self._find(name)) is not None:
                    found[name] = path.read_bytes()
        return found

    def weights(self) -> Path:
        """The file of weights, or the index of their shards, which then lie beside it."""
        if self._path.is_file():
            return self._path
        problem: OSError = FileNotFoundError(
            f"{self.name!r} has none of {', '.join(_WEIGHT_FILES)}"
        )
        for name in _WEIGHT_FILES:
            try:
                path = self._find(name)
            except ConnectionError as error:  # A file later in the list may be in the cache.
                problem = problem if isinstance(problem, ConnectionError) else error
                continue
            if path is not None:
                if self._remote and name.endswith(".json"):
                    listed = parse_json(path.read_bytes(), path).get("weight_map", {})
                    for shard in sorted(set(listed.values())):
                        self._find(shard)
                return path
        raise problem

    def _find(self, name: str) -> Path | None:
        if self._remote:
            return self._download(name)
        if self._path.is_file() and self._path.name not in _WEIGHT_FILES:
            return None  # A config beside a lone weights file may belong to another model.
        path = (self._path if self._path.is_dir() else self._path.parent) / name
        return path if path.is_file() else None

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        options: Any = {"revision": self._revision, "local_files_only": not self._reachable}
        try:
            path = Path(hf_hub_download(self.name, name, **options))
        except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
            local = isinstance(error, errors.LocalEntryNotFoundError)
            answer = getattr(error.__cause__ if local else error, "response", None)
            if getattr(answer, "status_code", None) in _NOT_OFFERED:
                return None
            self._reachable = False  # Later requests would only wait for the same timeout.
            raise ConnectionError(
                f"could not reach Hugging Face for {self.name!r}, whose {name} is not in the "
                "cache. Check the network and HF_HUB_OFFLINE, or pass a folder with the model"
            ) from error
        if path.parent.parent.name == "snapshots":  # All files are to come from one commit.
            self._revision = path.parent.name
        return path


def parse_json(contents: bytes, name: object) -> dict[str, Any]:
    """The object in the JSON file of this name."""
    try:
        return dict(json.loads(contents))
    except (ValueError, TypeError) as error:
        raise io.LoadError(f"{name}: it is not a JSON object: {error}") from None
