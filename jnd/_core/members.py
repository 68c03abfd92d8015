"""The members of `NDArray` that are ops, declared for type checkers.

`jnd._methods` binds them, which keeps the core from importing the ops.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generic, Protocol, overload

if TYPE_CHECKING:
    import builtins
    from collections.abc import Callable, Iterator, Sequence
    from types import ModuleType

    import numpy as np
    from typing_extensions import TypeVar

    from jnd._core.array import ArrayLike, NDArray, Rank0

    # The default lets a bare `NDArray` mean any rank.
    R = TypeVar("R", bound=int, covariant=True, default=Any)
else:
    from typing import TypeVar

    R = TypeVar("R", bound=int, covariant=True)


class _Reduction(Protocol):
    @overload
    def __call__(self) -> Rank0: ...
    @overload
    def __call__(
        self, axis: int | Sequence[int] | None = None, *, keepdims: bool = False, **options: Any
    ) -> NDArray: ...


class _Selection(Protocol[R]):
    def get(self) -> NDArray: ...
    def set(self, values: ArrayLike) -> NDArray[R]: ...
    def add(self, values: ArrayLike) -> NDArray[R]: ...
    def subtract(self, values: ArrayLike) -> NDArray[R]: ...
    def multiply(self, values: ArrayLike) -> NDArray[R]: ...
    def min(self, values: ArrayLike) -> NDArray[R]: ...
    def max(self, values: ArrayLike) -> NDArray[R]: ...


class _At(Protocol[R]):
    def __getitem__(self, index: Any) -> _Selection[R]: ...


class Members(Generic[R]):
    """Each annotated name is the op of that name, with the array as its first argument."""

    __slots__ = ()

    at: _At[R]
    T: NDArray[R]
    mT: NDArray[R]
    real: NDArray[R]
    imag: NDArray[R]

    abs: Callable[[], NDArray[R]]
    ceil: Callable[[], NDArray[R]]
    conj: Callable[[], NDArray[R]]
    copy: Callable[[], NDArray[R]]
    cos: Callable[[], NDArray[R]]
    exp: Callable[[], NDArray[R]]
    floor: Callable[[], NDArray[R]]
    isfinite: Callable[[], NDArray[R]]
    isinf: Callable[[], NDArray[R]]
    isnan: Callable[[], NDArray[R]]
    kernel_rot: Callable[[], NDArray[R]]
    log: Callable[[], NDArray[R]]
    log1p: Callable[[], NDArray[R]]
    reciprocal: Callable[[], NDArray[R]]
    rsqrt: Callable[[], NDArray[R]]
    sign: Callable[[], NDArray[R]]
    sin: Callable[[], NDArray[R]]
    sqrt: Callable[[], NDArray[R]]
    square: Callable[[], NDArray[R]]
    tan: Callable[[], NDArray[R]]
    tanh: Callable[[], NDArray[R]]

    hardsigmoid: Callable[[], NDArray[R]]
    hardswish: Callable[[], NDArray[R]]
    logsigmoid: Callable[[], NDArray[R]]
    mish: Callable[[], NDArray[R]]
    relu: Callable[[], NDArray[R]]
    relu6: Callable[[], NDArray[R]]
    selu: Callable[[], NDArray[R]]
    sigmoid: Callable[[], NDArray[R]]
    silu: Callable[[], NDArray[R]]
    softsign: Callable[[], NDArray[R]]
    tanhshrink: Callable[[], NDArray[R]]
    celu: Callable[..., NDArray[R]]
    elu: Callable[..., NDArray[R]]
    gelu: Callable[..., NDArray[R]]
    hardshrink: Callable[..., NDArray[R]]
    hardtanh: Callable[..., NDArray[R]]
    leaky_relu: Callable[..., NDArray[R]]
    log_softmax: Callable[..., NDArray[R]]
    rrelu: Callable[..., NDArray[R]]
    softmax: Callable[..., NDArray[R]]
    softmin: Callable[..., NDArray[R]]
    softplus: Callable[..., NDArray[R]]
    softshrink: Callable[..., NDArray[R]]
    threshold: Callable[..., NDArray[R]]

    argsort: Callable[..., NDArray[R]]
    astype: Callable[..., NDArray[R]]
    clip: Callable[..., NDArray[R]]
    copy_into: Callable[..., NDArray[R]]
    dilate: Callable[..., NDArray[R]]
    flip: Callable[..., NDArray[R]]
    pad: Callable[..., NDArray[R]]
    permute: Callable[..., NDArray[R]]
    put_flat: Callable[..., NDArray[R]]
    roll: Callable[..., NDArray[R]]
    round: Callable[..., NDArray[R]]
    scale: Callable[..., NDArray[R]]
    shrink: Callable[..., NDArray[R]]
    sort: Callable[..., NDArray[R]]
    sum_masked: Callable[..., NDArray[R]]
    swap: Callable[..., NDArray[R]]
    transpose: Callable[..., NDArray[R]]
    tril: Callable[..., NDArray[R]]
    triu: Callable[..., NDArray[R]]

    batch_elem: Callable[..., NDArray]
    contract: Callable[..., NDArray]
    cumulative_prod: Callable[..., NDArray]
    cumulative_sum: Callable[..., NDArray]
    expand: Callable[..., NDArray]
    flatten: Callable[..., NDArray]
    matmul: Callable[..., NDArray]
    matvec: Callable[..., NDArray]
    outer: Callable[..., NDArray]
    reshape: Callable[..., NDArray]
    squeeze: Callable[..., NDArray]
    squeeze_to: Callable[..., NDArray]
    take: Callable[..., NDArray]
    take_flat: Callable[..., NDArray]
    tile: Callable[..., NDArray]
    unsqueeze: Callable[..., NDArray]
    topk: Callable[..., tuple[NDArray, NDArray]]
    unstack: Callable[..., tuple[NDArray, ...]]

    all: _Reduction
    amax: _Reduction
    amin: _Reduction
    any: _Reduction
    argmax: _Reduction
    argmin: _Reduction
    logsumexp: _Reduction
    max: _Reduction
    mean: _Reduction
    min: _Reduction
    prod: _Reduction
    std: _Reduction
    sum: _Reduction
    var: _Reduction

    maximum: Callable[[ArrayLike], NDArray]
    minimum: Callable[[ArrayLike], NDArray]
    pow: Callable[[ArrayLike], NDArray]

    # The other methods that NumPy's arrays or torch's tensors have.
    bfloat16: Callable[[], NDArray[R]]
    bool: Callable[[], NDArray[R]]
    clone: Callable[[], NDArray[R]]
    contiguous: Callable[[], NDArray[R]]
    cpu: Callable[[], NDArray[R]]
    detach: Callable[[], NDArray[R]]
    double: Callable[[], NDArray[R]]
    erf: Callable[[], NDArray[R]]
    expm1: Callable[[], NDArray[R]]
    float: Callable[[], NDArray[R]]
    half: Callable[[], NDArray[R]]
    int: Callable[[], NDArray[R]]
    log10: Callable[[], NDArray[R]]
    log2: Callable[[], NDArray[R]]
    logical_not: Callable[[], NDArray[R]]
    long: Callable[[], NDArray[R]]
    neg: Callable[[], NDArray[R]]
    t: Callable[[], NDArray[R]]
    clamp: Callable[..., NDArray[R]]
    clamp_max: Callable[..., NDArray[R]]
    clamp_min: Callable[..., NDArray[R]]
    gather: Callable[..., NDArray[R]]
    index_add: Callable[..., NDArray[R]]
    index_select: Callable[..., NDArray[R]]
    logcumsumexp: Callable[..., NDArray[R]]
    movedim: Callable[..., NDArray[R]]
    narrow: Callable[..., NDArray[R]]
    scatter: Callable[..., NDArray[R]]
    scatter_add: Callable[..., NDArray[R]]
    swapaxes: Callable[..., NDArray[R]]
    to: Callable[..., NDArray[R]]
    type_as: Callable[..., NDArray[R]]
    add: Callable[[ArrayLike], NDArray]
    bmm: Callable[[ArrayLike], NDArray]
    div: Callable[[ArrayLike], NDArray]
    dot: Callable[[ArrayLike], NDArray]
    eq: Callable[[ArrayLike], NDArray]
    ge: Callable[[ArrayLike], NDArray]
    gt: Callable[[ArrayLike], NDArray]
    le: Callable[[ArrayLike], NDArray]
    logical_and: Callable[[ArrayLike], NDArray]
    logical_or: Callable[[ArrayLike], NDArray]
    lt: Callable[[ArrayLike], NDArray]
    mm: Callable[[ArrayLike], NDArray]
    mul: Callable[[ArrayLike], NDArray]
    ne: Callable[[ArrayLike], NDArray]
    sub: Callable[[ArrayLike], NDArray]
    cumprod: Callable[..., NDArray]
    cumsum: Callable[..., NDArray]
    diag: Callable[..., NDArray]
    diagonal: Callable[..., NDArray]
    expand_as: Callable[..., NDArray]
    lerp: Callable[..., NDArray]
    masked_fill: Callable[..., NDArray]
    new_full: Callable[..., NDArray]
    new_ones: Callable[..., NDArray]
    new_zeros: Callable[..., NDArray]
    norm: Callable[..., NDArray]
    ravel: Callable[..., NDArray]
    repeat_interleave: Callable[..., NDArray]
    reshape_as: Callable[..., NDArray]
    trace: Callable[..., NDArray]
    unflatten: Callable[..., NDArray]
    chunk: Callable[..., tuple[NDArray, ...]]
    cummax: Callable[..., tuple[NDArray, ...]]
    cummin: Callable[..., tuple[NDArray, ...]]
    split_with_sizes: Callable[..., tuple[NDArray, ...]]
    unbind: Callable[..., tuple[NDArray, ...]]
    dim: Callable[[], builtins.int]
    numel: Callable[[], builtins.int]
    numpy: Callable[[], np.ndarray[Any, Any]]

    if TYPE_CHECKING:

        @overload
        def __add__(self, other: complex, /) -> NDArray[R]: ...
        @overload
        def __add__(self, other: ArrayLike, /) -> NDArray: ...
        def __add__(self, other: ArrayLike, /) -> NDArray: ...

        __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __add__
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __add__
        __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = __rpow__ = __add__
        __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = __add__
        __lt__ = __le__ = __gt__ = __ge__ = __add__

        def __eq__(self, other: object, /) -> NDArray: ...  # type: ignore[override]
        def __ne__(self, other: object, /) -> NDArray: ...  # type: ignore[override]
        def __matmul__(self, other: ArrayLike, /) -> NDArray: ...
        def __rmatmul__(self, other: ArrayLike, /) -> NDArray: ...
        def __neg__(self) -> NDArray[R]: ...
        def __pos__(self) -> NDArray[R]: ...
        def __abs__(self) -> NDArray[R]: ...
        def __invert__(self) -> NDArray[R]: ...
        def __getitem__(self, index: Any, /) -> NDArray: ...
        def __iter__(self) -> Iterator[NDArray]: ...
        def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType: ...
