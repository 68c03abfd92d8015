"""A seeded part of torch's operator samples. `python -m tests.parity` runs them all."""

import random

import jax
import pytest

import jnd

pytest.importorskip("torch")
pytest.importorskip("expecttest")

from tests.parity import harness, report

LISTED = [name for name, entry in harness.ENTRIES.items() if harness.is_listed(entry)]


def test_no_sample_differs_and_nearly_all_pass():
    verdicts = [harness.judge(name, limit=2) for name in random.Random(0).sample(LISTED, 80)]
    assert [v for v in verdicts if v.status == harness.DIFFERENT] == []
    assert sum(v.passed for v in verdicts) > 0.8 * sum(v.samples for v in verdicts)


@pytest.mark.parametrize(
    ("ours", "status", "reason"),
    [
        (jnd.sin, harness.PASS, ""),
        (lambda x: jnd.sin(x) * 1.01, harness.DIFFERENT, "result 0 has"),
        (lambda x: jnd.sin(x)[None], harness.DIFFERENT, "shape"),
        (lambda x: jnd.sin(x).astype(jnd.float16), harness.DIFFERENT, "dtype"),
        (lambda x: jnd.sin(x) + x - jax.lax.stop_gradient(x), harness.DIFFERENT, "gradient 0"),
        (lambda x: x.reshape(7), harness.REFUSED, "ValueError: reshape"),
    ],
)
def test_the_harness_tells_the_cases_apart(ours, status, reason):
    verdict = harness.judge("sin", ours=ours)
    assert verdict.status == status
    assert reason in verdict.reason
    assert reason in report.page([verdict])
