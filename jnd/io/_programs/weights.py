"""Gathering the tensors of a saved model, and making its layer."""

import enum
import hashlib
from typing import Any

import numpy as np

from jnd._core.array import NDArray
from jnd._core.counter import Counter
from jnd._core.dtypes import ENABLE_X64, narrow_dtype
from jnd.io._base.byte_reader import Source
from jnd.io._base.errors import LoadError, LoadOverflowError
from jnd.io._base.lazy_array import Stored
from jnd.io._base.materialize import cast, materialise
from jnd.io._programs.aten import narrowing, wide
from jnd.io._programs.aten.promotion import keep_extreme
from jnd.io._programs.saved_model import Program, SavedModel, with_tied_keys
from jnd.io._programs.state import BATCHES, WRITTEN, Slot
from jnd.nn._base.sealing import buffer

_RESERVED = ("", "_structure", "_marked", "_once_sealed", "_program", "_tied_keys", WRITTEN)
_MAX_STATIC_SIZE = 2**16


class Role(enum.Enum):
    """What a tensor is to the model."""

    PARAMETER = enum.auto()
    BUFFER = enum.auto()
    # A buffer that the state dict leaves out.
    TRANSIENT = enum.auto()


class Weights:
    """Collects a file's tensors, each once, and what makes its program differ from others."""

    def __init__(self, source: Source) -> None:
        self.source = source
        # Appended to the keys of constants, when two programs share all their other tensors.
        self.suffix = ""
        self._slots: dict[Stored, Slot] = {}
        self._roles: dict[str, tuple[Stored, Role]] = {}
        self._tied: dict[str, str] = {}
        self._unnamed: set[str] = set()
        self._hash = hashlib.sha256()

    def add(self, key: str, stored: Stored, role: Role) -> Slot:
        """Make `stored` a leaf under `key`, unless it is one already."""
        if not isinstance(stored, Stored):
            raise LoadError(f"the weight {key!r:.120} is not a plain tensor")
        if stored not in self._slots and self._is_too_wide(stored):
            return self._built_in(key, stored)
        if stored not in self._slots:
            self._slots[stored] = Slot(key, None, stored.dtype.name == "int32")
            self._roles[key] = stored, role
            self.note(key, stored.dtype.name == "int32")
        slot = self._slots[stored]
        if role is not Role.TRANSIENT and slot.key != key and slot.static is None:
            self._tied[key] = slot.key
        return slot

    def add_constant(self, key: str, stored: Stored, role: Role = Role.TRANSIENT) -> Slot:
        """Numbers and small integer tensors may give sizes, so they are part of the program."""
        whole = stored.dtype.kind in "iub" and np.prod(stored.shape) <= _MAX_STATIC_SIZE
        if stored in self._slots:
            return self._slots[stored]
        key += self.suffix
        if stored.shape and not whole:
            self._unnamed.add(key)
            return self.add(key, stored, role)
        return self._built_in(key, stored)

    def _is_too_wide(self, stored: Stored) -> bool:
        """Whether it holds integers that no leaf can, as the multipliers of a hash do."""
        if stored.dtype.name != "int64" or wide.is_on():
            return False
        self.source.check_expansion(stored.cost)
        return not narrowing.in_range(stored.read())

    def _built_in(self, key: str, stored: Stored) -> Slot:
        values = stored.read()
        dtype = wide.INT64 if stored.dtype.name == "int64" else narrow_dtype(stored.dtype)
        if not stored.shape:
            values = np.asarray(keep_extreme(values.item(), dtype), values.dtype)
        values = cast(values, dtype, ENABLE_X64)
        self.note(key, values.dtype, values.shape, values.tobytes())
        return self._slots.setdefault(stored, Slot(key, values, dtype == np.int32))

    def note(self, *facts: Any) -> None:
        """Make these part of the program's identity."""
        self._hash.update(repr(facts).encode())

    def digest(self) -> bytes:
        """The program's identity."""
        return self._hash.digest()

    def build(self, program: Program) -> SavedModel:
        """Read the tensors, and make the layer."""
        arrays = materialise(
            {k: stored for k, (stored, _) in self._roles.items()}, self.source, None
        )
        for key in (*self._roles, *self._tied):
            if any(part in _RESERVED or part[:2] == part[-2:] == "__" for part in key.split(".")):
                raise LoadError(f"a layer cannot hold a weight under the name {key!r:.120}")
        tree: dict[str, Any] = {}
        for key, (_, role) in self._roles.items():
            if not isinstance(array := arrays[key], NDArray):
                raise LoadOverflowError(f"{key!r:.120} does not fit in 32 bits: {ENABLE_X64}")
            *path, name = key.split(".")
            members = tree
            for step in path:
                members = members.setdefault(step, {})
            if key in self._unnamed and role is Role.PARAMETER and np.isinf(array).any():
                role = Role.BUFFER  # It is a mask, and weight decay would turn it into NaN.
            if name == BATCHES and array.dtype.kind == "i" and not array.shape:
                array = Counter.of(array.data)
            is_parameter = role is Role.PARAMETER
            members[name] = array if is_parameter else buffer(array, persistent=role is Role.BUFFER)
        return with_tied_keys(SavedModel(tree, program), self._tied)
