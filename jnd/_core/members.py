"""The members of `NDArray` that are ops, declared for type checkers.

`jnd._methods` binds them, which keeps the core from importing the ops.
"""

from typing import TYPE_CHECKING, Any, Generic

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    # The default lets a bare `NDArray` mean any rank.
    R = TypeVar("R", bound=int, covariant=True, default=Any)
else:
    from typing import TypeVar

    R = TypeVar("R", bound=int, covariant=True)


class Members(Generic[R]):
    __slots__ = ()
