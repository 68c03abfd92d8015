"""`make device` keeps to its time, and its report passes only what passed."""

import time

import pytest

from benchmarks.device import __main__ as device


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(device, "GRACE", 0.2)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")


def test_a_part_that_hangs_is_stopped():
    code = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); signal.pause()"
    assert device.python(["-c", code], time.monotonic() + 0.5).status is None


def test_a_failing_test_is_named(tmp_path):
    (path := tmp_path / "test_it.py").write_text("def test_a(): pass\ndef test_b(): assert 0\n")
    verdict, text = device.core_tests([str(path)], 1, time.monotonic() + 60)
    assert verdict == "FAILED: 1 passed, 1 failed" and "test_b" in text


@pytest.mark.parametrize(
    ("status", "wrong", "verdict"),
    [(0, "", "passed"), (None, "", "incomplete"), (0, '"the loss"', "FAILED"), (1, "", "FAILED")],
)
def test_the_report(status, wrong, verdict, tmp_path, monkeypatch):
    seconds = '"seconds": {"jnd": 0.002, "flax": 0.003}'
    row = f'row: {{"title": "GPT", {seconds}, "absent": {{}}, "wrong": [{wrong}]}}'

    def python(arguments, deadline):
        outputs = {"jnd": (0, "devices  1 x cpu"), "pytest": (0, "a.py::test PASSED [100%]")}
        return device.Finished(*outputs.get(arguments[1], (status, row)))

    monkeypatch.setattr(device, "python", python)
    failed = device.main(["--tests", "a.py", "--report", str(tmp_path / "report.md")])
    (report,) = (path.read_text() for path in tmp_path.iterdir())
    assert failed == (verdict == "FAILED") and f"- Benchmark: {verdict}" in report
    assert "| GPT | float32 | 2.0 ms | 3.0 ms (1.50) |" in report
