"""A folder of checkpoints, kept by Orbax. Importing this imports Orbax, which is slow."""

import itertools
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from jnd.training import _stored
from jnd.training._processes import from_each
from jnd.training._state import TrainState


def newest(
    folder: Path, like: TrainState, settings: dict[str, Any], processes: int
) -> tuple[TrainState, dict[str, Any], list[Path]] | None:
    """The state and record of the newest sound checkpoint, and the damaged ones after it."""
    steps = sorted((int(p.name) for p in folder.glob("*") if p.name.isdecimal()), reverse=True)
    if len(set(from_each(np.int32(max(steps, default=-1)), processes))) > 1:
        raise ValueError(f"the processes see different checkpoints in {folder}: it must be shared")
    damaged: dict[Path, str] = {}
    for path in (folder / str(step) for step in steps):
        cause = ""
        try:
            arrays, record = _stored.read(path, like, settings)
        except _stored.MismatchError as error:
            raise ValueError(str(error)) from None
        except Exception as error:  # Orbax, TensorStore and json each have errors of their own.
            cause = f"{type(error).__name__}: {error!s:.200}"
        if from_each(np.bool_(cause), processes).any():
            damaged[path] = cause or "another process could not read it"
        elif (state := _stored.verified(arrays, record, like)) is None:
            damaged[path] = "its arrays do not match their checksums"
        else:
            for bad, why in damaged.items():
                message = f"the checkpoint {bad} is damaged ({why}); falling back to {path}"
                warnings.warn(message, stacklevel=2)
            return state, record, list(damaged)
    if damaged:
        causes = "; ".join(f"{path.name}: {why}" for path, why in damaged.items())
        raise ValueError(
            f"every checkpoint in {folder} is damaged, or is not jnd's ({causes}). "
            "To start again, give the run a new folder"
        )
    return None


class Writer:
    """Saves in the background, and deletes all but the last `keep` once a save is complete."""

    def __init__(self, folder: Path, keep: int, damaged: list[Path]) -> None:
        # Their steps will be saved again. They are kept, in case the fault was in the reading.
        for path in damaged if jax.process_index() == 0 else ():
            names = (path.with_name(f"damaged-{path.name}-{n}") for n in itertools.count(1))
            path.rename(next(name for name in names if not name.exists()))
        folder.mkdir(parents=True, exist_ok=True)
        from_each(np.True_, jax.process_count())  # Nobody lists the folder before that is done.
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(folder, options=options, item_names=("state", "run"))

    def save(self, step: int, state: TrainState, record: dict[str, Any]) -> None:
        """Start a save. On return the arrays have been copied, and the next step may reuse them."""
        self._manager.save(step, args=_stored.contents(state, record), force=True)

    def close(self) -> None:
        """Wait for the last save, and raise its error if it failed."""
        self._manager.close()
