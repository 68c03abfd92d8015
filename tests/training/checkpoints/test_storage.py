"""A run at a gs:// URL. A local folder stands for the bucket, so nothing is sent anywhere."""

import functools
import json
import os
import sys
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath
from etils.epath import gpath

from jnd import io
from jnd.training import Checkpoints, CSVLogger, Every, KeepBest, TensorBoard
from tests.training.runs import assert_same_run, linear, run, start

URL = "gs://_bucket_/run"


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """The folder behind `URL`. Orbax is given that, and saves to it as it does to a bucket."""
    local = tmp_path / "bucket" / "run"
    monkeypatch.chdir(tmp_path)
    for client in ("gcsfs", "google.auth", "google.cloud"):
        monkeypatch.setitem(sys.modules, client, None)

    def at(x):
        is_url = isinstance(x, str | os.PathLike) and os.fspath(x).startswith(URL)
        return os.fspath(x).replace(URL, str(local)) if is_url else x

    class Backend:
        def __getattr__(self, name):
            f = getattr(gpath._PREFIX_TO_BACKEND[None], name)
            return lambda *args, **options: f(*map(at, args), **options)

    def redirect(cls, name):
        f = getattr(cls, name)
        monkeypatch.setattr(cls, name, lambda x, path, **k: f(x, epath.Path(at(path)), **k))

    monkeypatch.setattr(gpath, "_is_tf_installed", lambda: False)
    monkeypatch.setitem(gpath._PREFIX_TO_BACKEND, "gs", Backend())
    redirect(ocp.AsyncCheckpointer, "save")
    redirect(ocp.StandardCheckpointHandler, "restore")
    in_place = {"temporary_path_class": ocp.path.atomicity.CommitFileTemporaryPath}
    monkeypatch.setattr(
        ocp, "AsyncCheckpointer", functools.partial(ocp.AsyncCheckpointer, **in_place)
    )
    yield local
    assert [path.name for path in tmp_path.iterdir()] == ["bucket"]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_run_resumes_past_a_save_that_was_cut_off_and_one_that_is_damaged(bucket):
    run(epochs=4, checkpoints=URL)
    assert names(bucket) == ["12", "6", "9"]
    (bucket / "12/commit_success.txt").unlink()
    index = bucket / "12/_CHECKPOINT_METADATA"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"commit_timestamp_nsecs": None}))
    assert Checkpoints(URL).restore(start()).step == 9

    (bucket / "9/run/metadata").write_text("{")
    (bucket / "6/commit_success.txt").unlink()  # As in a checkpoint that was copied from a disk.
    with pytest.warns(UserWarning, match=f"{URL}/9 is damaged.*falling back to {URL}/6"):
        resumed = run(epochs=5, checkpoints=Checkpoints(epath.Path(URL), keep=2))
    assert_same_run(resumed, run(epochs=5), atol=0)
    assert names(bucket) == ["12", "15", "damaged-9-1"]


def test_the_callbacks_write_to_a_bucket(bucket):
    def read(_):
        seen.append(
            b"".join(p.read_bytes() for p in (bucket / "logs").iterdir()).count(b"accuracy")
        )

    pytest.importorskip("tensorboardX")
    seen, state = [], start(linear)
    for _ in range(2):
        best = KeepBest("loss", f"{URL}/best.safetensors")
        callbacks = [best, CSVLogger(f"{URL}/log.csv"), TensorBoard(f"{URL}/logs"), Every(4, read)]
        state, history = run(state=state, callbacks=callbacks, epochs=2)
    assert seen == [1, 2, 3] and names(bucket) == [
        "best.1.safetensors",
        "best.safetensors",
        "log.csv",
        "logs",
    ]
    log = np.genfromtxt(bucket / "log.csv", delimiter=",", names=True)
    assert log["step"].tolist() == [3, 6, 9, 12] and log["loss"][2:].tolist() == history["loss"]
    np.testing.assert_array_equal(io.load(bucket / "best.safetensors")["bias"], best.model.bias)


@pytest.mark.parametrize(
    "kind", [Checkpoints, CSVLogger, TensorBoard, functools.partial(KeepBest, "loss")]
)
def test_what_would_land_in_a_local_folder_is_refused(kind):
    for folder, text in [
        ("s3://bucket/run", "mount s3://bucket/run as a folder"),
        (Path("s3://bucket/run"), "mount"),
        (Path(URL), "given as a string"),
    ]:
        with pytest.raises(ValueError, match=text):
            kind(folder)
