"""Callbacks that write the scores: to a CSV file, or for TensorBoard."""

import abc
import csv
import os
import tempfile
from io import StringIO
from pathlib import Path
from typing import Any

import jax

from jnd._core.errors import as_int
from jnd.training._callbacks.protocol import Callback, Run
from jnd.training._locations import located, set_aside, write_whole


class _Logger(Callback, abc.ABC):
    """In process 0, writes each entry of the history, and with `every` single steps' scores."""

    def __init__(self, path: str | os.PathLike[str], *, every: int | None = None) -> None:
        self.path = located(path)
        self.every = None if every is None else as_int("every", every, 1)

    def on_start(self, run: Run) -> None:
        if jax.process_index() == 0:
            self._open(run)

    def on_step(self, run: Run) -> None:
        if jax.process_index() == 0:
            self._write(run, {f"step_{name}": value for name, value in run.scores.items()})

    def on_scores(self, run: Run) -> None:
        if jax.process_index() == 0:
            self._write(run, run.scores)

    @abc.abstractmethod
    def _open(self, run: Run) -> None: ...

    @abc.abstractmethod
    def _write(self, run: Run, scores: dict[str, float]) -> None: ...


class CSVLogger(_Logger):
    """Write a row of `step`, `epoch` and the scores for each entry of the history.

    A resumed run drops the rows that came after its checkpoint, and a state that has been trained
    before adds to its log. Any other file at the path is kept, as `log.1.csv` for `log.csv`.

    Args:
        path: The file, or a `gs://` URL. Its folder is made if need be.
        every: Also write the scores of every nth step, as `step_loss` and so on.

    >>> import optax
    >>> data, key = (np.eye(2), [0, 1]), jax.random.key(0)
    >>> state = jnd.training.TrainState.create(nn.Linear(2, 2, key=key), optax.sgd(1.0), key=key)
    >>> _ = jnd.training.fit(state, data, epochs=2, callbacks=[jnd.training.CSVLogger("log.csv")])
    >>> np.genfromtxt("log.csv", delimiter=",", names=True).dtype.names
    ('step', 'epoch', 'loss', 'accuracy')
    """

    def _open(self, run: Run) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._columns, rows = self._read()
        kept = rows[: self.memory.get("rows")]
        if self._columns and not (
            self._columns[:2] == ["step", "epoch"] and _ends_by(kept, run.step)
        ):
            set_aside(self.path)
            self._columns, kept = [], []
        self._columns = self._columns or ["step", "epoch"]
        self._rewrite(kept)

    def _write(self, run: Run, scores: dict[str, float]) -> None:
        row = {"step": run.step, "epoch": run.epoch} | {_as_text(k): v for k, v in scores.items()}
        new = [name for name in row if name not in self._columns]
        if new or not isinstance(self.path, Path):  # A file in a bucket cannot be added to.
            self._columns += new
            self._rewrite([*self._read()[1], row])
            return
        with self.path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns).writerow(row)
        self.memory["rows"] += 1

    def _read(self) -> tuple[list[str], list[dict[str, Any]]]:
        data = self.path.read_bytes() if self.path.exists() else b""
        reader = csv.DictReader(StringIO(data.decode(errors="replace"), newline=""))
        return list(reader.fieldnames or ()), list(reader)

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        writer = csv.DictWriter(text := StringIO(), self._columns)
        writer.writeheader()
        writer.writerows(rows)
        write_whole(self.path, text.getvalue().encode())
        self.memory["rows"] = len(rows)


class TensorBoard(_Logger):
    """Write each entry of the history for TensorBoard. It needs `pip install tensorboardX`.

    What an earlier run wrote in the folder for later steps is hidden, so a resumed run's curves
    do not double back.

    Args:
        path: The folder to give to `tensorboard --logdir`. It may be a `gs://` URL, which is
            brought up to date with each entry.
        every: Also write the scores of every nth step, as `step_loss` and so on.

    Attributes:
        writer: During a run, tensorboardX's `SummaryWriter`, which can add images and the like.

    >>> import optax, os
    >>> data, key = (np.eye(2), [0, 1]), jax.random.key(0)
    >>> state = jnd.training.TrainState.create(nn.Linear(2, 2, key=key), optax.sgd(1.0), key=key)
    >>> _ = jnd.training.fit(state, data, epochs=2, callbacks=[jnd.training.TensorBoard("logs")])
    >>> os.listdir("logs")
    ['events.out.tfevents...']
    """

    writer: Any = None
    # For a bucket, the local folder in which the writer works.
    _staging: tempfile.TemporaryDirectory[str] | None = None

    def on_scores(self, run: Run) -> None:
        super().on_scores(run)
        self._upload()

    def on_end(self, run: Run) -> None:
        if self.writer is not None:
            self.writer.close()
            self._upload()
            self.writer = None
        if self._staging is not None:
            self._staging.cleanup()
            self._staging = None

    def _open(self, run: Run) -> None:
        try:
            from tensorboardX import SummaryWriter
            from tensorboardX.proto.event_pb2 import Event, SessionLog
        except ImportError as error:
            raise ImportError(
                "TensorBoard needs tensorboardX: run `pip install tensorboardX`, "
                'or in a clone of jnd `pip install ".[tensorboard]"`'
            ) from error
        self.path.mkdir(parents=True, exist_ok=True)
        if not isinstance(self.path, Path):
            self._staging = tempfile.TemporaryDirectory()
        # Files are named by the second, and read in the order of their names.
        suffix = f".{sum(path.name.startswith('events.') for path in self.path.iterdir()):05}"
        folder = self._staging.name if self._staging else str(self.path)
        self.writer = SummaryWriter(folder, filename_suffix=suffix)
        # Its `flush` does not wait for its queue, so events go straight to the file.
        events = self.writer.file_writer.event_writer
        events.add_event = events._ev_writer.write_event
        restart = Event(session_log=SessionLog(status=SessionLog.START))
        self.writer.file_writer.add_event(restart, run.step + 1)
        self.writer.flush()
        self._upload()

    def _upload(self) -> None:
        for path in Path(self._staging.name).rglob("*") if self._staging else ():
            target = self.path / path.relative_to(self.writer.logdir).as_posix()
            if path.is_dir():
                target.mkdir(parents=True, exist_ok=True)
            else:
                write_whole(target, path.read_bytes())

    def _write(self, run: Run, scores: dict[str, float]) -> None:
        for name, value in scores.items():
            self.writer.add_scalar(name, value, run.step)
        self.writer.flush()


def _ends_by(rows: list[dict[str, str]], step: int) -> bool:
    return all((row.get("step") or "").isdecimal() and int(row["step"]) <= step for row in rows)


def _as_text(name: str) -> str:
    """A column's name that no spreadsheet takes for a formula, and that is not one of ours."""
    is_unsafe = name.startswith(("=", "+", "-", "@", "\t", "\r")) or name in ("step", "epoch")
    return "'" * is_unsafe + name
