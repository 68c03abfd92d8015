"""Drawing images."""

from collections.abc import Iterable

import numpy as np

from jnd._core.array import ArrayLike, operand
from jnd._core.errors import as_int, naming
from jnd._core.extras import pyplot
from jnd._ops.image import as_batch


@naming
def show(
    x: ArrayLike, titles: Iterable[object] | None = None, *, columns: int = 8, limit: int = 64
) -> None:
    """Draw an image or a batch with Matplotlib, in a notebook or a window.

    Floats from 0 to 1 and uint8 are drawn as they are. Any other image, such as a normalised one,
    is stretched over the full range.

    Args:
        x: HW, CHW or NCHW, with 1, 3 or 4 channels.
        titles: One for each image.
        columns: The images in a row.
        limit: The most images to draw; a caption says how many there were.
    """
    batch = as_batch("x", operand(x))
    if titles is None or isinstance(titles, str):
        titles = [titles or ""] * len(batch)
    names = list(map(str, titles.tolist() if hasattr(titles, "tolist") else titles))
    if len(names) != len(batch):
        raise ValueError(f"there are {len(names)} titles for {len(batch)} images")

    images = np.asarray(batch[: as_int("limit", limit, 1)])
    columns = min(as_int("columns", columns, 1), len(images))
    rows, side = -(-len(images) // columns), min(4, 10 / columns)
    height = side * float(np.clip(images.shape[2] / images.shape[3], 0.25, 2)) + 0.3 * any(names)
    plt = pyplot()
    figure, axes = plt.subplots(
        rows, columns, figsize=(columns * side, rows * height), squeeze=False, layout="constrained"
    )
    for axis in axes.flat:
        axis.set_axis_off()
    for axis, image, name in zip(axes.flat, images, names, strict=False):
        pixels = image.astype(np.float32) / (255 if image.dtype == np.uint8 else 1)
        finite = pixels[np.isfinite(pixels)]
        if finite.size and (finite.min() < 0 or finite.max() > 1):
            pixels = (pixels - finite.min()) / (np.ptp(finite) or 1)
        pixels = pixels[0] if len(pixels) == 1 else np.moveaxis(pixels, 0, 2)
        axis.imshow(pixels, cmap="gray", vmin=0, vmax=1)
        axis.set_title(name, fontsize=9, parse_math=False)
    if len(images) < len(batch):
        figure.supxlabel(f"the first {len(images)} of {len(batch):,} images", fontsize=9)
    plt.show()
