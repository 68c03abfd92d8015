"""Finding weights and their configs: in a file, a folder or a Hugging Face repository."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from jnd import io

Weights: TypeAlias = str | os.PathLike[str]

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
# Under these names transformers finds no weights, and so cannot misread narrow ones.
NARROW, NARROW_INDEX = "quantized.safetensors", "quantized.safetensors.index.json"
ADAPTER = "adapter_config.json"
_TORCH = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_WEIGHT_FILES = (WEIGHTS, INDEX, *_TORCH, NARROW, NARROW_INDEX)
_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.pt)(?<!\.pth)(?<!\.bin)(?<!\.safetensors)")
# What a hub or a mirror of one answers when asked for a file that it does not offer.
_NOT_OFFERED = (401, 403, 404)
# How long a model that is in the cache waits to hear of a newer one.
_PATIENCE_SECONDS = 3


class Repository:
    """The files that go with some weights."""

    def __init__(self, source: Weights, revision: str | None = None) -> None:
        self.name = os.fspath(source)
        self._path = Path(source).expanduser()
        self.is_remote = not self._path.exists()
        self._revision, self._reachable = revision, True
        # The optional files that are not in the cache, and could not be asked for.
        self.unknown: set[str] = set()
        if self.is_remote and not (isinstance(source, str) and _REPOSITORY.fullmatch(source)):
            raise FileNotFoundError(
                f"there is no file or folder {self.name!r}, and it is not the name of a "
                'Hugging Face repository with its owner, such as "timm/resnet18.a1_in1k"'
            )
        if revision is not None and not self.is_remote:
            raise ValueError(
                f"revision= is for a Hugging Face repository, and {self.name!r} is a path"
            )
        if self.is_remote:
            self._check_cache()

    def config(self, name: str = "config.json") -> dict[str, Any]:
        """A JSON file of settings. Weights that come alone have none."""
        path = self._find(name)
        if path is None and self.is_remote and name == "config.json":
            at = f" at revision {self._revision!r}" if self._revision else ""
            raise FileNotFoundError(
                f"Hugging Face offers no {name} for {self.name!r}{at}, and there is no such local "
                "path. Check the name; a private or gated model needs `hf auth login`"
            )
        return {} if path is None else parse_json(path.read_bytes(), path)

    @property
    def is_adapter(self) -> bool:
        """Whether it holds one of peft's adapters, and no model of its own."""
        return self._find("config.json") is None and self._find(ADAPTER) is not None

    @property
    def source(self) -> str:
        """A name that finds it from any working directory."""
        return self.name if self.is_remote else str(self._path.resolve())

    def optional(self, names: Iterable[str]) -> dict[str, bytes]:
        """The contents of those of the files that can be had."""
        found = {}
        for name in names:
            try:
                if (path := self._find(name)) is not None:
                    found[name] = path.read_bytes()
            except ConnectionError:
                self.unknown.add(name)
        return found

    def listed(self, folder: str, usual: Iterable[str]) -> list[str]:
        """The names of the files in a subfolder. Of a remote one, the `usual` ones are guessed."""
        names = usual if self.is_remote else [path.name for path in (self._path / folder).glob("*")]
        return [f"{folder}/{name}" for name in sorted(names)]

    def weights(self, names: Sequence[str] = _WEIGHT_FILES) -> Path:
        """The file of weights, or the index of their shards, which then lie beside it."""
        if self._path.is_file():
            return self._path
        problem: OSError = FileNotFoundError(f"{self.name!r} has none of {', '.join(names)}")
        for name in names:
            try:
                path = self._find(name)
            except ConnectionError as error:  # A file later in the list may be in the cache.
                problem = problem if isinstance(problem, ConnectionError) else error
                continue
            if path is not None:
                if self.is_remote and name.endswith(".json"):
                    listed = parse_json(path.read_bytes(), path).get("weight_map", {})
                    for shard in sorted(set(listed.values())):
                        self._find(shard)
                return path
        raise problem

    def _find(self, name: str) -> Path | None:
        if self.is_remote:
            return self._download(name)
        if self._path.is_file() and self._path.name not in _WEIGHT_FILES:
            return None  # A config beside a lone weights file may belong to another model.
        path = (self._path if self._path.is_dir() else self._path.parent) / name
        return path if path.is_file() else None

    def _check_cache(self) -> None:
        """Ask once, and briefly, whether what is cached is current. A download would ask again."""
        import huggingface_hub as hub

        cached = hub.try_to_load_from_cache(self.name, "config.json", revision=self._revision)
        if not isinstance(cached, str) or (commit := Path(cached).parent.name) == self._revision:
            return
        url = hub.hf_hub_url(self.name, "config.json", revision=self._revision)
        try:
            if hub.get_hf_file_metadata(url, timeout=_PATIENCE_SECONDS).commit_hash == commit:
                self._revision = commit
        except Exception:  # The errors differ with the library that the hub makes requests with.
            self._reachable = False

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        if re.fullmatch("[0-9a-f]{40}", self._revision or ""):
            cached = try_to_load_from_cache(self.name, name, revision=self._revision)
            if cached is not None:
                return Path(cached) if isinstance(cached, str) else None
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


def as_json(fields: Mapping[str, Any]) -> bytes:
    """The contents of a config file."""
    return json.dumps(fields, indent=2).encode() + b"\n"


def parse_json(contents: bytes, name: object) -> dict[str, Any]:
    """The object in the JSON file of this name."""
    try:
        return dict(json.loads(contents))
    except (ValueError, TypeError) as error:
        raise io.LoadError(f"{name}: it is not a JSON object: {error}") from None
