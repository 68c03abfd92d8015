"""torch's names for dtypes."""

import jax.numpy as jnp

from jnd._core.dtypes import DType
from jnd.io._base.raw_dtypes import raw_dtype

# The dtypes that have a storage class of their own, and that class.
STORAGE_CLASSES = {
    "bool": "BoolStorage",
    "uint8": "ByteStorage",
    "int8": "CharStorage",
    "int16": "ShortStorage",
    "int32": "IntStorage",
    "int64": "LongStorage",
    "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage",
    "float32": "FloatStorage",
    "float64": "DoubleStorage",
    "complex64": "ComplexFloatStorage",
    "complex128": "ComplexDoubleStorage",
}
_UNTYPED = (
    *(f"uint{bits}" for bits in (16, 32, 64)),
    *(f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
)

# By dotted name, such as "torch.float32".
DTYPES: dict[str, DType] = {f"torch.{n}": jnp.dtype(n) for n in (*STORAGE_CLASSES, *_UNTYPED)}

# By the storage's class name. Quantised storages hold plain integers.
STORAGE_DTYPES: dict[str, DType] = {
    **{storage: jnp.dtype(name) for name, storage in STORAGE_CLASSES.items()},
    "UntypedStorage": jnp.dtype("uint8"),
    "QUInt8Storage": jnp.dtype("uint8"),
    "QInt8Storage": jnp.dtype("int8"),
    "QInt32Storage": jnp.dtype("int32"),
}

# The bytes of an element, for the dtypes that JAX lacks.
_RAW = {
    **dict.fromkeys(("float4_e2m1fn_x2", "bits1x8", "bits2x4", "bits4x2", "bits8"), 1),
    **{f"{sign}int{bits}": 1 for sign in ("", "u") for bits in range(1, 8)},
    "bits16": 2,
    "complex32": 4,
}


def dtype_named(name: str) -> DType | None:
    """The dtype for a dotted name. One that JAX lacks is raw bytes, if its size is known."""
    short = name.removeprefix("torch.")
    return raw_dtype(short, _RAW[short]) if short in _RAW else DTYPES.get(name)
