"""Regions under `torch.autocast`, in which some ops cast their inputs first."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from jnd._core.dtypes import DType, is_floating
from jnd.io._programs.aten.table import names
from jnd.io._programs.aten.tensor import Tensor, map_nested

# The ops that run in the region's dtype.
_NARROW = (
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d _convolution linear "
    "matmul linalg_matmul mm bmm addmm baddbmm addbmm linalg_vecdot einsum prelu "
    "scaled_dot_product_attention _native_multi_head_attention"
)
_LOSSES = (
    "mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss kl_div nll_loss nll_loss_nd "
    "nll_loss2d binary_cross_entropy_with_logits cdist prod"
)
# The ops that run in float32, on the CPU and on other devices.
_WIDE_ON_CPU = (
    "avg_pool3d max_pool3d adaptive_avg_pool3d grid_sampler polar quantile nanquantile stft trace "
    "view_as_complex inverse linalg_inv linalg_solve linalg_cholesky linalg_svd svd linalg_svdvals "
    "linalg_eigh linalg_eigvalsh linalg_qr qr cross_entropy_loss binary_cross_entropy fft_fft "
    "fft_ifft fft_rfft fft_irfft fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2 fft_fftn fft_ifftn "
    "fft_rfftn fft_irfftn"
)
_WIDE_ELSEWHERE = (
    "acos asin cosh sinh tan erfinv exp expm1 log log10 log1p log2 pow reciprocal rsqrt softplus "
    "layer_norm group_norm cosine_similarity dist pdist renorm logsumexp softmax log_softmax "
    "cumprod cumsum sum norm linalg_vector_norm cross_entropy_loss"
)


_RUNS_NARROW = names(_NARROW)
_RUNS_WIDE = {True: names(_LOSSES, _WIDE_ON_CPU), False: names(_LOSSES, _WIDE_ELSEWHERE)}


class Autocast(NamedTuple):
    """A region in which autocast is on."""

    device: str
    dtype: DType

    def cast(self, name: str, inputs: Any) -> Any:
        """The inputs as the op `name` is to get them."""
        if name not in _RUNS_NARROW and name not in _RUNS_WIDE[self.device == "cpu"]:
            return inputs
        dtype = self.dtype if name in _RUNS_NARROW else jnp.float32

        def convert(x: Any) -> Any:
            if not isinstance(x, Tensor) or not is_floating(x.dtype) or x.dtype.itemsize > 4:
                return x
            return x if x.dtype == dtype else Tensor.of(x.value.astype(dtype))

        return map_nested(convert, inputs)
