"""The private modules that released pickles name, and where their contents are now."""

import importlib
import sys
from types import ModuleType
from typing import Any, NamedTuple

from jnd._core.array import NDArray, wrap
from jnd._ops import reduction, running

_NOW_PUBLIC = {
    "jnd.nn": "activation attention containers context conv dropout embedding flax layer linear "
    "loss norm padding parameters paths pool rearrange recurrent state_dict summary transforms",
    "jnd.io": "model",
    "jnd.models": "classifier generate preprocessing pretrained",
    "jnd.training": "batches evaluate fit step",
}
_MOVED = {f"{home}._{name}": home for home, names in _NOW_PUBLIC.items() for name in names.split()}
_FAMILIES = ("bert", "dinov2", "gpt2", "llama", "resnet", "vit")
_MOVED |= {f"jnd.models._{name}": f"jnd.models._families.{name}" for name in _FAMILIES}
_MOVED |= {
    "jnd.models._configured": "jnd.models._model",
    "jnd.models._text_files": "jnd.models._hub.files",
    "jnd._kernels.allocator": "jnd._core.allocator",
    "jnd._kernels.conv": __name__,
    "jnd.nn.functional._packed": __name__,
    # Python looks for the packages above a module first.
    "jnd.io._torch": "jnd.io._programs",
    "jnd.io._torch.export": "jnd.io._programs.pt2",
    "jnd.io._torch.script": "jnd.io._programs.script",
    "jnd.io._torch.export.graph": "jnd.io._programs.pt2.graph",
    "jnd.io._torch.export.reader": "jnd.io._programs.pt2.reader",
    "jnd.io._torch.export.signature": "jnd.io._programs.pt2.signature",
    "jnd.io._torch.model": "jnd.io._programs.saved_model",
    "jnd.io._torch.script.code": "jnd.io._programs.script.code",
    "jnd.io._torch.script.reader": "jnd.io._programs.script.reader",
    "jnd.io._chai": "jnd.io._programs.chai",
    "jnd.nn._freeze": "jnd.nn._tools.freeze",
    "jnd.nn._nnx_module": "jnd.nn._tools.nnx_module",
    "jnd.nn._sealing": "jnd.nn._base.sealing",
    "jnd.nn._static": "jnd.nn._base.static_values",
    "jnd.nn._structure": "jnd.nn._base.attribute_roles",
}
_RENAMED = {"TextFiles": "Files"}


class Packed(NamedTuple):
    """The further layouts in which a released frozen model holds its filters. They are dropped."""

    channels_last: Any
    winograd: Any


def with_packed(data: Any, packed: Packed) -> NDArray:
    """The filters of such a model."""
    return wrap(data)


class _MovedModule(ModuleType):
    """Stands under an old name, and imports the new module only when a pickle asks."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Tools that walk `sys.modules` must not set off imports.
            raise AttributeError(name)
        return getattr(importlib.import_module(_MOVED[self.__name__]), _RENAMED.get(name, name))


vars(reduction).update({k: vars(running)[k] for k in ("cumulative_sum", "cumulative_prod")})
sys.modules.update({name: _MovedModule(name) for name in _MOVED})
