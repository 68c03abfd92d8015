"""Reading the arrays of other libraries into NumPy, torch's among them, without importing torch."""

import sys
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt


def is_torch_tensor(x: Any) -> bool:
    """Whether `x` is a torch tensor, which it can be only if the program has imported torch."""
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_torch_module(x: Any) -> bool:
    """Whether `x` is a `torch.nn.Module`."""
    return isinstance(x, getattr(sys.modules.get("torch.nn"), "Module", ()))


def to_numpy(x: Any) -> npt.NDArray[Any]:
    """`np.asarray`, for torch tensors of any dtype, device and layout too. It may share memory."""
    if isinstance(x, list | tuple) and x and is_torch_tensor(x[0]):
        return np.asarray([to_numpy(item) for item in x])
    if not is_torch_tensor(x):
        return np.asarray(x)
    torch = sys.modules["torch"]
    tensor = (x.dequantize() if x.is_quantized else x).detach().cpu().to_dense()
    if tensor.dtype == torch.complex32:
        tensor = tensor.to(torch.complex64)
    name = str(tensor.dtype).removeprefix("torch.")
    if not name.startswith(("bfloat", "float8")):
        return np.asarray(tensor.numpy(force=True))
    # NumPy has these dtypes only through JAX, so the bits cross as integers.
    bits = tensor.view(torch.int16 if name == "bfloat16" else torch.uint8)
    return np.asarray(bits.numpy(force=True)).view(jnp.dtype(name))
