"""What the array API standard lets a library ask about this one."""

import sys
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from jnd._core.array import NDArray
from jnd._core.dtypes import DType
from jnd._core.errors import check_choice

_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
__array_api_version__ = _VERSIONS[-1]


def array_namespace(x: NDArray, /, *, api_version: str | None = None) -> ModuleType:
    """The `jnd` module, which implements the array API standard."""
    check_choice("api_version", api_version, (None, *_VERSIONS))
    return sys.modules["jnd"]


class _Info:
    """The devices, dtypes and optional features of the `jnd` namespace."""

    def capabilities(self) -> dict[str, Any]:
        """The optional features. Shapes that depend on values are not offered: `jit` lacks them."""
        return dict(jnp.__array_namespace_info__().capabilities())

    def default_device(self) -> Any:
        """Where new arrays go."""
        return jnp.zeros(()).device

    def devices(self) -> tuple[Any, ...]:
        """The devices of the default backend."""
        return tuple(jax.devices())

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        """The default dtype of each kind."""
        return dict(jnp.__array_namespace_info__().default_dtypes())

    def dtypes(
        self, *, device: Any = None, kind: str | tuple[str, ...] | None = None
    ) -> dict[str, DType]:
        """The standard's dtypes that are available, by name; with `kind`, those of that kind."""
        return dict(jnp.__array_namespace_info__().dtypes(kind=kind))


def __array_namespace_info__() -> _Info:
    """The standard's inspection object."""
    return _Info()
