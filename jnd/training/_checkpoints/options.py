"""Where and how often a run is saved."""

import dataclasses
import os
from typing import TypeVar

from jnd._core.errors import as_int
from jnd.training._locations import located
from jnd.training._sharding import donatable

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Checkpoints:
    """Where and how often `fit` saves its run. If the folder holds one, `fit` resumes it.

    Args:
        folder: A folder that no other run uses, and that every process can see. It may be a
            `gs://` URL, which is the one kind to which Orbax writes arrays.
        every: The number of steps between saves. By default there is one with each entry of the
            history. The end of the run is always saved, and so is a run that is interrupted.
        keep: How many of the newest to keep.
        strict: Whether it is an error that the folder's run had other starting weights, another
            key, other data, or another optimiser or loss. Turn it off to change one in mid-run.

    >>> import optax
    >>> data, key = (np.eye(2), [0, 1]), jax.random.key(0)
    >>> start = jnd.training.TrainState.create(nn.Linear(2, 2, key=key), optax.sgd(1.0), key=key)
    >>> saving = jnd.training.Checkpoints("run", every=100, keep=2)
    >>> _ = jnd.training.fit(start, data, epochs=3, checkpoints=saving)
    >>> int(saving.restore(start).step)
    3
    >>> slower = start.replace(optimizer=optax.sgd(0.1))
    >>> saving = jnd.training.Checkpoints("run", strict=False)
    >>> int(jnd.training.fit(slower, data, epochs=5, checkpoints=saving)[0].step)
    5
    """

    folder: str | os.PathLike[str]
    every: int | None = None
    keep: int = 3
    strict: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.folder, str | os.PathLike):
            raise TypeError(f"checkpoints must be a folder or a Checkpoints, got {self.folder!r}")
        located(self.folder)
        as_int("keep", self.keep, 1)
        if self.every is not None:
            as_int("every", self.every, 1)

    def restore(self, like: T) -> T:
        """The newest state in the folder, which is only read.

        Args:
            like: A state with the same structure, whose arrays lie where these are to go.
        """
        from jnd.training._checkpoints.folder import newest
        from jnd.training._checkpoints.storage import resolved

        found = newest(resolved(self.folder), donatable(like), {}, processes=1)
        if found is None:
            raise FileNotFoundError(f"there is no checkpoint in {self.folder}")
        for path, cause in found.damaged.items():
            raise ValueError(
                f"the checkpoint {path} is damaged ({cause}). To restore step {found.step} "
                "instead, move the later ones out of the folder"
            )
        state: T = found.checkpoint.state
        return state
