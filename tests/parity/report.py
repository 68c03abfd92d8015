"""The verdicts as a page of the docs."""

import collections
import re
import textwrap

import jax
import torch

from tests.parity.entries import FUNCTIONAL
from tests.parity.harness import DIFFERENT, ENTRIES, MISSING, PASS, REFUSED, TOLERANCE
from tests.parity.layers import LAYER

INTRODUCTION = f"""\
# Parity with torch

jnd is run on the samples with which torch tests its own operators (`op_db`) and layers
(`module_db`, without the lazy ones), and must give the same shapes, dtypes, values, gradients and
buffers. `make parity` runs them all and writes this page; `python -m tests.parity conv pool`
runs the entries whose names contain one of those words.

These results are for torch {torch.__version__} and JAX {jax.__version__} on a CPU. Samples are
float32 where the entry takes it. The tolerance is {TOLERANCE:g} of the value, plus as much of 1 or
of a tenth of the array's largest value, whichever is more. Where torch's gradient is NaN, jnd's is
free. A sample that names a 64-bit dtype runs with `jax_enable_x64`. Of a sample that draws random
numbers only the shape and dtype are compared, and its entry counts as random.

| Status | Meaning |
|---|---|
| {PASS} | Every sample agrees. |
| {REFUSED} | jnd raises an error on some samples, and agrees on the others. |
| {MISSING} | jnd has no such function. |
| {DIFFERENT} | On some sample jnd gives another answer, without an error. |
"""
GAPS = """\
## What does not pass

Every layer and every entry of `nn.functional` is compared, and passes unless it is in this table.
So are torch's other entries that match a function of `jnd`; `make parity` prints the rest.
"""
STATUSES = (PASS, REFUSED, MISSING, DIFFERENT)


def groups(verdicts):
    functional = [v for v in verdicts if v.name.startswith(FUNCTIONAL)]
    layers = [v for v in verdicts if v.name.startswith(LAYER)]
    return {
        "Layers": layers,
        "`nn.functional`, deterministic": [v for v in functional if not v.random],
        "`nn.functional`, random": [v for v in functional if v.random],
        "The `jnd` namespace": [v for v in verdicts if v not in functional + layers],
    }


def summary(verdicts):
    """A table of how many entries have each status."""
    lines = [f"| Entries | all | {' | '.join(STATUSES)} | samples that agree |", "|---" * 7 + "|"]
    for title, group in groups(verdicts).items():
        if group:
            counts = collections.Counter(v.status for v in group)
            cells = [f"{counts[PASS]} ({counts[PASS] / len(group):.0%})"]
            cells += [str(counts[status]) for status in STATUSES[1:]]
            agree = f"{sum(v.passed for v in group)} of {sum(v.samples for v in group)}"
            lines.append(f"| {title} | {len(group)} | {' | '.join(cells)} | {agree} |")
    return "\n".join(lines)


def page(verdicts):
    """The whole page."""
    rows = [
        _row(v) for group in groups(sorted(verdicts)).values() for v in group if v.status != PASS
    ]
    table = [
        "| Entry | Status | Samples that agree | First of the others |",
        "|---" * 4 + "|",
        *rows,
    ]
    parts = [INTRODUCTION, "## Summary\n", summary(verdicts) + "\n", GAPS, *table, ""]
    return "\n".join(parts)


def untried(verdicts):
    """The entries that have no verdict, as text."""
    names = sorted(ENTRIES.keys() - {v.name for v in verdicts})
    return textwrap.fill(f"Not compared: {', '.join(names)}.", 100, break_on_hyphens=False)


def _short(name):
    return name.removeprefix(FUNCTIONAL).removeprefix(LAYER)


def _row(verdict):
    reason = re.sub(r"^sample \d+: ", "", verdict.reason.partition("\n")[0])
    reason = textwrap.shorten(reason, 140, placeholder=" ...").replace("|", r"\|").replace("`", "'")
    name, counts = _short(verdict.name), f"{verdict.passed} of {verdict.samples}"
    return f"| `{name}` | {verdict.status} | {counts} | {reason and f'`{reason}`'} |"
