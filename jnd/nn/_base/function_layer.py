"""The base of layers that are a function and its settings."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, dataclass_transform

from jnd._core.array import ArrayLike, Like, NDArray, R
from jnd._core.docstrings import documented
from jnd.nn._base.context import Context
from jnd.nn._base.layer import Layer


@dataclass_transform(eq_default=False)
class Applied(Layer):
    """A subclass names a `function` and annotates its settings, which become its arguments.

    Its docstring is completed from the function's.
    """

    _function: ClassVar[Callable[..., Any]]
    # What a family of layers adds to the docstrings of their functions.
    _shared_docs: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, function: Callable[..., Any] | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if function is not None:
            cls._function = function
        if cls.__module__.startswith("jnd."):  # A user's subclass keeps its own `__init__`.
            dataclasses.dataclass(cls, eq=False, repr=False)
            if function is not None:
                documented(*cls._shared_docs, like=function)(cls)

    def _apply(self, *inputs: Any, **more: Any) -> Any:
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        settings = {field.name: getattr(self, field.name) for field in fields}
        return type(self)._function(*inputs, **settings | more)


class SameRank(Applied):
    """One array in, and one of the same rank out."""

    def __call__(self, x: Like[R], ctx: Context | None = None) -> NDArray[R]:
        y: NDArray[R] = self._apply(x)
        return y


class AnyResult(Applied):
    """One array in, and a result that depends on the settings."""

    def __call__(self, x: ArrayLike, ctx: Context | None = None) -> Any:
        return self._apply(x)
