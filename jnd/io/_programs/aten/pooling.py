"""Pooling and resampling."""

import functools
import math
from typing import Any

from jnd._core.bounds import check_concrete
from jnd.io._programs.aten.network import backward_of, with_lists
from jnd.io._programs.aten.table import Function, aten, define
from jnd.nn import functional as F
from jnd.nn.functional._unpool import unpool_to


def _with_indices(pool: Function) -> Function:
    return with_lists(functools.partial(pool, return_indices=True))


def _resize(mode: str, antialias: bool = False) -> Function:
    """The scales come as one list or one by one. Given with a size, they place the samples."""

    def resize(x: Any, output_size: Any, *rest: Any, **named: Any) -> Any:
        settings = [*rest, *named.values()]
        align_corners = None if mode.startswith("nearest") else settings.pop(0)
        scales = settings[0] if settings and isinstance(settings[0], list) else settings
        options: dict[str, Any] = {"align_corners": align_corners, "antialias": antialias}
        if len(scales) == x.ndim - 2 and all(scales):
            sizes = [int(n * scale) for n, scale in zip(x.shape[2:], scales, strict=True)]
            if output_size is None or list(output_size) == sizes:
                return F.interpolate(x, None, tuple(scales), mode, **options)
        if any(scales) and not align_corners:
            raise ValueError(f"the scales {scales} do not give the size {output_size}")
        return F.interpolate(x, tuple(map(int, output_size)), None, mode, **options)

    return resize


@aten("grid_sampler grid_sampler_2d grid_sampler_3d")
def _grid_sampler(input: Any, grid: Any, mode: int, padding_mode: int, align_corners: bool) -> Any:
    modes, paddings = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    return F.grid_sample(input, grid, modes[mode], paddings[padding_mode], align_corners)


@aten("max_unpool2d max_unpool3d")
def _max_unpool(self: Any, indices: Any, output_size: Any, *unused: Any) -> Any:
    check_concrete("index", indices, 0, math.prod(output_size))
    return unpool_to(self, indices, output_size)


for _rank in (1, 2, 3):
    for _name in (f"{kind}_pool{_rank}d" for kind in ("max", "avg", "adaptive_avg")):
        define({_name: with_lists(getattr(F, _name))})
    define(
        {
            f"max_pool{_rank}d_with_indices": _with_indices(getattr(F, f"max_pool{_rank}d")),
            f"adaptive_max_pool{_rank}d": _with_indices(getattr(F, f"adaptive_max_pool{_rank}d")),
            f"_adaptive_avg_pool{_rank}d": with_lists(getattr(F, f"adaptive_avg_pool{_rank}d")),
            f"upsample_nearest{_rank}d": _resize("nearest"),
            f"_upsample_nearest_exact{_rank}d": _resize("nearest-exact"),
        }
    )

define(
    {
        "upsample_linear1d": _resize("linear"),
        "upsample_bilinear2d": _resize("bilinear"),
        "upsample_bicubic2d": _resize("bicubic"),
        "upsample_trilinear3d": _resize("trilinear"),
        "_upsample_bilinear2d_aa": _resize("bilinear", antialias=True),
        "_upsample_bicubic2d_aa": _resize("bicubic", antialias=True),
        "_upsample_lanczos2d_aa": _resize("lanczos", antialias=True),
        "affine_grid_generator": F.affine_grid,
        "avg_pool2d_backward": backward_of(with_lists(F.avg_pool2d)),
        "max_pool2d_with_indices_backward": backward_of(
            lambda *args: with_lists(F.max_pool2d)(*args[:-1])
        ),
        "_adaptive_avg_pool2d_backward": lambda grad, x: backward_of(F.adaptive_avg_pool2d)(
            grad, x, grad.shape[-2:]
        ),
    }
)
