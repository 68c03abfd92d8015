"""What a model of sentence-transformers does to a text before the network, and to its output."""

from collections.abc import Callable
from io import BytesIO
from typing import Any

import numpy as np

from jnd import io
from jnd.models._hub.files import sentence_modules

# From a text's hidden states, `(T, width)`, to a vector. The order is that of older files.
_MODES: dict[str, Callable[[Any], Any]] = {
    "cls": lambda x: x[0],
    "max": lambda x: x.max(0),
    "mean": lambda x: x.mean(0),
    "mean_sqrt_len_tokens": lambda x: x.sum(0) / np.sqrt(len(x)),
    "weightedmean": lambda x: np.average(x, 0, np.arange(1, len(x) + 1)),
    "lasttoken": lambda x: x[-1],
}
_OLDER_FLAGS = ["cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens"]
_OLDER_FLAGS += ["weightedmean_tokens", "lasttoken"]
_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: x.clip(0),
}


class Pooling:
    """The steps that a model's files list, with the caller's `prompt` and `normalize`."""

    def __init__(self, model: Any, prompt: str | None, normalize: bool | None) -> None:
        self._files = files = model._files
        own = files.settings("sentence_bert_config.json")
        whole = files.settings("config_sentence_transformers.json")
        self.max_length: int | None = own.get("max_seq_length")
        self._is_lowered, self._width = own.get("do_lower_case"), whole.get("truncate_dim")
        usual = (whole.get("prompts") or {}).get(whole.get("default_prompt_name")) or ""
        self._prompt = usual if prompt is None else prompt
        steps = sentence_modules(files.contents)
        if (needed := "sentence_bert_config.json" if steps else "modules.json") in files.unknown:
            raise ConnectionError(
                f"Hugging Face could not be asked for {needed}, which may say how to pool. "
                "Load it once with the network up, or from a folder"
            )
        kinds = [kind for kind, _ in steps]
        is_known = kinds[:2] == ["Transformer", "Pooling"] and {*kinds[2:]} <= {
            "Dense",
            "Normalize",
        }
        if steps and (
            not is_known or own.get("transformer_task") not in (None, "feature-extraction")
        ):
            raise ValueError(
                f"embed has Transformer, Pooling, Dense and Normalize, got {kinds!r:.200}"
            )
        self._modes = ["lasttoken" if hasattr(model, "get_input_embeddings") else "mean"]
        if steps:
            self._modes = self._modes_in(self._settings(steps[1][1]))
        self._steps, self._normalize = steps[2:], normalize
        if normalize is False and kinds[-1:] == ["Normalize"]:
            self._steps = self._steps[:-1]

    def prepared(self, text: str) -> str:
        """What the tokenizer is given."""
        text = self._prompt + text
        return text.lower() if self._is_lowered else text

    def pooled(self, states: Any) -> Any:
        """One text's vector, from its hidden states."""
        return np.concatenate([_MODES[mode](states) for mode in self._modes])

    def finished(self, vectors: Any) -> Any:
        """`(N, width)` after the steps that follow the pooling."""
        for kind, folder in self._steps:
            vectors = _unit(vectors) if kind == "Normalize" else self._dense(vectors, folder)
        vectors = vectors[:, : self._width]
        return (_unit(vectors) if self._normalize else vectors).astype(np.float32)

    def _modes_in(self, settings: dict[str, Any]) -> list[str]:
        flags = zip(_MODES, _OLDER_FLAGS, strict=True)
        older = [mode for mode, flag in flags if settings.get(f"pooling_mode_{flag}")]
        modes = np.ravel(settings.get("pooling_mode") or older or "mean").tolist()
        if not _MODES.keys() >= set(modes):
            raise ValueError(
                f"the model's pooling_mode is {modes!r:.80}, and embed has {list(_MODES)}"
            )
        if self._prompt and settings.get("include_prompt") is False:
            raise ValueError(
                "embed cannot leave a prompt out of the pooling, as include_prompt asks"
            )
        return list(modes)

    def _dense(self, vectors: Any, folder: str) -> Any:
        settings = self._settings(folder)
        name = settings.get("activation_function", "Tanh").rpartition(".")[2]
        if name not in _ACTIVATIONS or settings.get("use_residual"):
            raise ValueError(f"embed cannot apply the layer in {folder}: {settings!r:.200}")
        weights = io.load(BytesIO(self._contents(f"{folder}/model.safetensors")), dtype=np.float32)
        weights = {key: np.asarray(x) for key, x in weights.items()}
        return _ACTIVATIONS[name](
            vectors @ weights["linear.weight"].T + weights.get("linear.bias", 0)
        )

    def _settings(self, folder: str) -> dict[str, Any]:
        self._contents(f"{folder}/config.json")
        return dict(self._files.settings(f"{folder}/config.json"))

    def _contents(self, name: str) -> bytes:
        if name not in self._files.contents:
            raise FileNotFoundError(f"the model's modules.json needs {name}, which it came without")
        return bytes(self._files.contents[name])


def _unit(vectors: Any) -> Any:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
