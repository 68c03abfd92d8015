"""A data set of images that has one folder for each class."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import numpy.typing as npt

from jnd._core.array import ArrayLike, operand
from jnd._core.errors import as_int, as_ints, check_choice, check_rank
from jnd.io._base.errors import LoadError
from jnd.io._base.lazy_array import Host, allocate
from jnd.io._base.limits import DEFAULT_LIMITS, Limits
from jnd.io._base.materialize import THREADS
from jnd.io._formats.pillow_images import MODES
from jnd.io._image import decode

# Pillow needs a plug-in for some of these. They are listed so that no photo is skipped in silence.
_EXTENSION = re.compile(
    r"\.(avif|bmp|gif|hei[cf]|jfif|jp(2|e|e?g)|jxl|p[bgnp]m|png|qoi|tga|tiff?|webp)", re.IGNORECASE
)


class ImageFolder:
    """The images under `root/<class>/`, decoded on threads as they are asked for.

    `training.fit` takes it in place of arrays. Hidden files and folders, and files without an
    image's extension, are skipped.

    Args:
        root: The folder that holds one folder for each class.
        size: `(height, width)`, or one int for both. Each image is scaled until it covers that
            size, and cropped around its centre. Without it, the images must have one size.
        mode: As in `load_image`.
        threads: How many images are decoded at once.
        limits: As in `load_image`.
        classes: The classes in the order of their labels. Give validation data the `classes` of
            the training data. A class may lack a folder, but a folder of images needs a class.
        transform: Called on each image after `size`, as a CHW NumPy array, and on the decoding
            threads. Random changes belong in the `augment` of `fit`, which has keys.

    Attributes:
        classes: By default the folders' names, sorted. A label is an index into them.
        paths: Each image's file.
        labels: Each image's label.

    >>> import os
    >>> for name in ("cat", "dog"):
    ...     os.makedirs(f"pets/{name}")
    ...     io.save_image(f"pets/{name}/1.png", np.zeros((3, 20, 30)))
    >>> pets = io.ImageFolder("pets", size=8)
    >>> images, labels = pets.take([1, 0])
    >>> pets.classes, images.shape, labels.tolist()
    (['cat', 'dog'], (2, 3, 8, 8), [1, 0])
    """

    _transform: Callable[[Host], ArrayLike] | None = None  # A default, for older pickles.

    def __init__(
        self,
        root: str | os.PathLike[str],
        size: int | Sequence[int] | None = None,
        mode: str = "RGB",
        *,
        threads: int = THREADS,
        limits: Limits = DEFAULT_LIMITS,
        classes: Sequence[str] | None = None,
        transform: Callable[[Host], ArrayLike] | None = None,
    ) -> None:
        check_choice("mode", mode, MODES)
        self._size = None if size is None else as_ints("size", size, 2, 1)
        self._mode, self._threads, self._limits = mode, as_int("threads", threads, 1), limits
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function of one image, got {transform!r}")
        self._transform = transform
        folders = [path for path in _visible(Path(root).expanduser()) if path.is_dir()]
        images = {folder.name: list(_images(folder, set())) for folder in folders}
        self.classes = list(images) if classes is None else _class_names(classes, images, root)
        found = [images.get(name, []) for name in self.classes]
        self.paths = [path for paths in found for path in paths]
        self.labels = np.repeat(np.arange(len(found), dtype=np.int32), list(map(len, found)))
        if not self.paths:
            raise LoadError(
                f"{os.fspath(root)}: it has no images in folders. Give each class a folder, as in "
                f"{Path(root, 'cat', '1.jpg')}"
            )

    def __len__(self) -> int:
        return len(self.paths)

    def __repr__(self) -> str:
        return f"ImageFolder({len(self)} images, {len(self.classes)} classes)"

    def take(self, indices: ArrayLike) -> tuple[Host, npt.NDArray[np.int32]]:
        """The images at `indices`, stacked, and their labels."""
        chosen = np.asarray(indices)
        check_rank("indices", chosen.shape, (1,))
        if chosen.size and chosen.dtype.kind not in "iu":
            raise TypeError(f"indices must be integers, got {chosen.dtype}")
        chosen = chosen.astype(np.intp)
        labels, paths = self.labels[chosen], [self.paths[i] for i in chosen]
        with ThreadPoolExecutor(self._threads) as pool:
            images = list(pool.map(self._decode, paths))
        first = images[0] if images else self._decode(self.paths[0])
        shape = first.shape
        batch = allocate((len(images), *shape), first.dtype)
        for i, image in enumerate(images):
            if image.shape != shape:
                raise LoadError(
                    f"{paths[i]}: it has shape {image.shape}, but {paths[0]} has {shape}. Pass "
                    "size=(height, width) to bring the images to one size"
                )
            np.copyto(batch[i, ...], image, casting="safe")
        return batch, labels

    def _decode(self, path: Path) -> Host:
        image = decode(path, self._mode, self._size, self._limits)
        if self._transform is None:
            return image
        try:
            return np.asarray(operand(self._transform(image)))
        except Exception as error:
            error.add_note(f"in the transform of {path}, a {image.dtype} array {image.shape}")
            raise


def _class_names(classes: Sequence[str], images: dict[str, list[Path]], root: object) -> list[str]:
    names = list(classes)
    are_names = not isinstance(classes, str | set) and all(isinstance(n, str) for n in names)
    if not are_names or len(set(names)) < len(names):
        raise ValueError(f"classes must be a list of distinct names, got {classes!r:.200}")
    if unknown := [name for name, paths in images.items() if paths and name not in names]:
        raise ValueError(
            f"{root} has images in {unknown[0]!r}, which is not one of the classes, so they would "
            "have no label. Add it to classes=, or move the folder away"
        )
    return names


def _visible(folder: Path) -> list[Path]:
    litter = (".", "__MACOSX", "__pycache__", "@eaDir")
    return [folder / name for name in sorted(os.listdir(folder)) if not name.startswith(litter)]


def _images(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in seen:  # Links can form a loop.
        return
    seen.add(real)
    for path in _visible(folder):
        if path.is_dir():
            yield from _images(path, seen)
        elif _EXTENSION.fullmatch(path.suffix):
            yield path
