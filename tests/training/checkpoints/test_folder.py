import json
import os
import shutil
import signal
import sys
import warnings
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jnd import nn
from jnd.training import Checkpoints, Every
from tests.training.runs import (
    KEY,
    LABELS,
    ROWS,
    assert_same_run,
    in_batches,
    killed,
    linear,
    run,
    start,
)

VALIDATED = {"validation": (ROWS, LABELS), "epochs": 5}


def steps(folder):
    return sorted(int(path.name) for path in folder.iterdir() if path.name.isdigit())


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def undisturbed():
    return run(**VALIDATED)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    run(**VALIDATED, checkpoints=Checkpoints(folder, every=7))
    assert steps(folder) == [7, 14, 15]
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "run")


def doomed(folder, when):
    """A run that is killed in its seventh step, or as the save of step 12 is about to commit."""
    calls = iter(range(6, -1, -1))

    def kill_in_step():
        if when == "step" and not next(calls):
            os.kill(os.getpid(), signal.SIGKILL)

    def kill_in_save(event, args):
        if event == "os.rename" and os.path.basename(args[1]) == "12":
            os.kill(os.getpid(), signal.SIGKILL)

    def update(*args):
        jax.debug.callback(kill_in_step)
        return sgd.update(*args)

    sgd = start().optimizer
    sys.addaudithook(kill_in_save)
    state = start(optimizer=optax.GradientTransformation(sgd.init, update))
    run(state=state, **VALIDATED, checkpoints=Checkpoints(folder, every=2))


def test_a_run_killed_in_a_step_and_then_in_a_save_ends_as_if_undisturbed(tmp_path, undisturbed):
    killed(signal.SIGKILL, __file__, tmp_path, "step")
    assert steps(tmp_path)[-1] in (4, 6)
    killed(signal.SIGKILL, __file__, tmp_path, "save")
    assert steps(tmp_path)[-1] == 10 and list(tmp_path.glob("12.*"))

    seen = []
    options = {"checkpoints": Checkpoints(tmp_path, every=2), "callbacks": [Every(1, seen.append)]}
    resumed = run(**VALIDATED, **options)
    assert len(seen) == 5
    assert_same_run(resumed, undisturbed, atol=0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["12", "14", "15"]


def flip_a_weight(step):
    """Damage that Orbax would read back without complaint."""
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        arrays = checkpointer.restore(step / "state")
        arrays["0"] = arrays["0"].at[3, 3].multiply(-1)
        checkpointer.save(step / "state", arrays, force=True)


def edit_record(step):
    path = step / "run/metadata"
    path.write_text(path.read_text().replace('"batch_size": 8', '"batch_size": 9'))


DAMAGE = {
    "truncated": lambda step: [path.write_bytes(data[:9]) for path, data in files(step).items()],
    "no arrays": lambda step: shutil.rmtree(step / "state"),
    "flipped": flip_a_weight,
    "record": edit_record,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(folder, damage, undisturbed):
    DAMAGE[damage](folder / "15")
    with pytest.raises(ValueError, match=r"(?s)15 is damaged.*To restore step 14"):
        Checkpoints(folder).restore(start())
    with pytest.warns(UserWarning, match=r"(?s)15 is damaged.*falling back to .*14"):
        resumed = run(**VALIDATED, checkpoints=folder)
    assert_same_run(resumed, undisturbed, atol=0)
    assert steps(folder) == [7, 14, 15] and (folder / "damaged-15-1").is_dir()


def test_damage_to_an_older_checkpoint_does_no_harm(folder):
    DAMAGE["truncated"](folder / "7")
    state, history = run(**VALIDATED | {"epochs": 6}, checkpoints=folder)
    assert int(state.step) == 18 and len(history["val_loss"]) == 6
    assert steps(folder) == [14, 15, 18]


def test_with_no_sound_checkpoint_the_run_does_not_start_again(folder):
    DAMAGE["truncated"](folder)
    before = files(folder)
    with pytest.raises(ValueError, match=r"every checkpoint .* is damaged"):
        run(**VALIDATED, checkpoints=folder)
    assert files(folder) == before


def with_tanh():
    return start().replace(model=nn.set_at(start().model, "2", nn.Tanh()))


@pytest.mark.parametrize(
    "changes, text",
    [
        (lambda: {"state": start(linear)}, r"different model.*0\.weight float32\[12, 16\] there"),
        (lambda: {"state": with_tanh()}, "layer '2' is ReLU there and Tanh here"),
        (lambda: {"state": start(optimizer=optax.adam(1e-3))}, "different model or optimiser"),
        (lambda: {"batch_size": 4}, "batch_size is 8 there and 4 here"),
        (lambda: {"data": (ROWS[:20], LABELS[:20])}, "samples is 21 there and 20 here"),
        (lambda: {"accumulate": 2}, "accumulate is 1 there and 2 here"),
        (lambda: {"validation": (2 * ROWS, LABELS)}, "other data"),
        (lambda: {"epochs": 4}, "already past epochs=4"),
    ],
)
def test_another_runs_folder_is_refused_and_left_alone(saved, changes, text):
    before = files(saved)
    with pytest.raises(ValueError, match=text):
        run(**VALIDATED | changes(), checkpoints=saved)
    assert files(saved) == before


def test_a_newer_format_is_not_taken_for_damage(folder):
    path = folder / "15/run/metadata"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    with pytest.raises(ValueError, match=r"format 2.*upgrade"):
        run(**VALIDATED, checkpoints=folder)


def test_a_finished_run_is_returned_or_restored(saved, undisturbed, tmp_path):
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert_same_run(run(**VALIDATED, checkpoints=saved), undisturbed, atol=0)
    assert_same_run((Checkpoints(saved).restore(start()), {}), (undisturbed[0], {}), atol=0)
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        Checkpoints(tmp_path).restore(start())


def test_only_what_the_run_wrote_is_deleted(folder):
    run(epochs=1, checkpoints=folder / "1")
    shutil.copytree(folder / "7", folder / "3")
    for name in ("0", "14", "18", "2025", "5.orbax-checkpoint-tmp"):
        (folder / name).mkdir(exist_ok=True)
        (folder / name / "notes.txt").write_text("mine")
    (folder / "21").write_text("mine")
    mine = {
        k: v for k, v in files(folder).items() if k.relative_to(folder).parts[0] not in ("7", "15")
    }
    for epochs in (6, 7):
        got = run(**VALIDATED | {"epochs": epochs}, checkpoints=Checkpoints(folder, keep=1))
    assert_same_run(got, run(**VALIDATED | {"epochs": 7}), atol=0)
    assert mine.items() <= files(folder).items()
    assert steps(folder) == [0, 1, 3, 14, 18, 21, 2025]
    assert [path.name for path in folder.glob("*_*")] == ["21_1"]


@pytest.mark.parametrize("name", ["project [v2]", "a*b?c {d} 100%20 #é"])
def test_any_name_of_a_folder(tmp_path, name, undisturbed, caplog):
    run(**VALIDATED | {"epochs": 1}, checkpoints=tmp_path / name / "run")
    assert_same_run(run(**VALIDATED, checkpoints=tmp_path / name / "run"), undisturbed, atol=0)
    assert "OCDBT" not in caplog.text


def test_what_the_first_release_left_unmerged_under_brackets_is_read(folder, undisturbed):
    (folder / "15/state/manifest.ocdbt").unlink()
    shutil.rmtree(folder / "15/state/d")
    assert_same_run((Checkpoints(folder).restore(start()), {}), (undisturbed[0], {}), atol=0)


def test_a_record_of_the_first_release_resumes_within_an_epoch(folder, undisturbed):
    shutil.rmtree(folder / "15")
    sealed = json.loads((path := folder / "14/run/metadata").read_text())
    record = {name: sealed["record"][name] for name in ("model", "checksums", "settings")}
    names = "epoch", "batches", "samples", "history", "totals"
    record["progress"] = {name: sealed["record"]["progress"][name] for name in names}
    crc = zlib.crc32(json.dumps(record, sort_keys=True).encode())
    path.write_text(json.dumps({"format": 1, "crc32": crc, "record": record}))
    assert_same_run(run(**VALIDATED, checkpoints=folder), undisturbed, atol=1e-12)


def test_a_second_live_run_is_refused(tmp_path):
    def intrude(_):
        with pytest.raises(ValueError, match="another run is saving"):
            run(checkpoints=tmp_path)

    run(epochs=1, checkpoints=tmp_path, callbacks=[Every(2, intrude)])
    assert run(epochs=2, checkpoints=tmp_path)[0].step == 6


def test_an_iterable_resumes_within_its_epoch(tmp_path):
    def data(epoch):
        return in_batches()[epoch % 2 :]

    expected = run(data, checkpoints=Checkpoints(tmp_path, every=7, keep=2))
    shutil.rmtree(tmp_path / "8")
    with pytest.raises(ValueError, match=r"2 batches with 16 samples .* has 8"):
        run(in_batches(4), checkpoints=tmp_path)
    assert_same_run(run(data, checkpoints=tmp_path), expected, atol=0)


class Odd(nn.Layer):
    def __init__(self):
        self.linear = nn.Linear(16, 4, key=KEY)
        self.empty, self.flags = jnp.zeros((0, 3)), jnp.array([True, False])
        self.half, self.phase = jnp.ones(3, "bfloat16"), nn.buffer(jnp.complex64(1j))

    def __call__(self, x):
        return self.linear(x)


def test_every_kind_of_array_is_kept(tmp_path):
    noisy = optax.chain(optax.add_noise(0.01, 0.5, KEY), optax.sgd(0.1))
    state = start().create(Odd(), noisy, key=KEY)
    data = ROWS[:16], LABELS[:16]
    run(data, state, epochs=1, checkpoints=tmp_path)
    resumed, expected = (run(data, state, epochs=2, checkpoints=c)[0] for c in (tmp_path, None))
    jax.tree.map(np.testing.assert_array_equal, resumed.model, expected.model)


def test_bad_options():
    with pytest.raises(ValueError, match="keep=0"):
        Checkpoints("run", keep=0)
    with pytest.raises(TypeError, match="must be a folder"):
        run(checkpoints=True)


if __name__ == "__main__":
    doomed(*sys.argv[1:])
