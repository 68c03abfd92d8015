import csv
import struct
import sys

import pytest

from jnd.training import CSVLogger, Every, TensorBoard
from tests.training.runs import LABELS, ROWS, run


def table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_csv_is_the_history(tmp_path):
    logger = CSVLogger(tmp_path / "new/log.csv")
    _, history = run(validation=(ROWS, LABELS), callbacks=[logger])
    rows = table(logger.path)
    columns = {name: [float(row[name]) for row in rows] for name in rows[0]}
    assert columns == {"step": [3, 6, 9], "epoch": [1, 2, 3], **history}


def test_a_trained_state_adds_to_its_log_and_any_other_file_is_kept(tmp_path):
    logger = CSVLogger(tmp_path / "log.csv")
    logger.path.write_text("my notes")
    state, _ = run(epochs=1, callbacks=[logger])
    run(state=state, epochs=1, callbacks=[logger])
    run(epochs=1, callbacks=[logger])
    assert (tmp_path / "log.1.csv").read_text() == "my notes"
    assert [row["step"] for row in table(tmp_path / "log.2.csv")] == ["3", "6"]
    assert [row["step"] for row in table(logger.path)] == ["3"]


def test_names_stay_text_and_may_appear_late(tmp_path):
    def step(count, batch):
        return count + 1, {'a,"é"\n': 1} | ({"=1+1": 2, "step": 3} if count else {})

    run([(ROWS,)], 0, step=step, epochs=2, callbacks=[CSVLogger(tmp_path / "log.csv")])
    assert table(tmp_path / "log.csv") == [
        {"step": "1", "epoch": "1", 'a,"é"\n': "1.0", "'=1+1": "", "'step": ""},
        {"step": "2", "epoch": "2", 'a,"é"\n': "1.0", "'=1+1": "2.0", "'step": "3.0"},
    ]


def events(path):
    """A TFRecord file: each record has a length, a checksum, its bytes and another checksum."""
    from tensorboardX.proto.event_pb2 import Event

    data = path.read_bytes()
    while data:
        (length,) = struct.unpack_from("<Q", data)
        yield Event.FromString(data[12 : 12 + length])
        data = data[16 + length :]


def test_tensorboard_gets_the_history_of_a_resumed_run(tmp_path):
    pytest.importorskip("tensorboardX")
    for epochs in (1, 3):
        logger = TensorBoard(tmp_path / "logs", every=4)
        _, history = run(epochs=epochs, callbacks=[logger], checkpoints=tmp_path / "run")
    found = [event for path in sorted(logger.path.iterdir()) for event in events(path)]
    scalars = [(v.tag, e.step, v.simple_value) for e in found for v in e.summary.value]
    assert [(step, value) for tag, step, value in scalars if tag == "loss"] == [
        (3 * epoch, pytest.approx(loss)) for epoch, loss in enumerate(history["loss"], 1)
    ]
    assert [step for tag, step, _ in scalars if tag == "step_loss"] == [4, 8]
    assert [event.step for event in found if event.HasField("session_log")] == [1, 4]


def test_an_entry_is_on_disk_by_the_next_step(tmp_path):
    def read(_):
        (path,) = tmp_path.iterdir()
        seen.append([e.step for e in events(path) for v in e.summary.value if v.tag == "loss"])

    pytest.importorskip("tensorboardX")
    seen = []
    run(callbacks=[TensorBoard(tmp_path), Every(4, read)])
    assert seen == [[3], [3, 6]]


def test_what_cannot_be_written_fails_before_the_first_step(tmp_path, monkeypatch):
    with pytest.raises(IsADirectoryError):
        run(callbacks=[Every(1, pytest.fail), CSVLogger(tmp_path)])
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(ImportError, match="pip install tensorboardX"):
        run(callbacks=[Every(1, pytest.fail), TensorBoard(tmp_path)])
