"""Run torch's operator samples. With no names, run them all and write docs/parity.md."""

import argparse
import multiprocessing
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor

import tests.conftest  # noqa: F401  # Makes compilation quick, so it comes before JAX.

# isort: split
from tests.parity import harness, report
from tests.support.shared import ROOT


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.parity", description=__doc__)
    parser.add_argument("names", nargs="*", help="regular expressions to find in entries' names")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count(), 8), help="processes")
    options = parser.parse_args()
    names = [
        name
        for name, entry in harness.ENTRIES.items()
        if re.search("|".join(options.names), name) and harness.is_listed(entry)
    ]
    if not names:
        parser.error(f"no entry matches {options.names}")
    if options.jobs == 1 or len(names) == 1:
        verdicts = list(map(harness.judge_aloud, names))
    else:
        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
            verdicts = list(pool.map(harness.judge_aloud, names))
    print(report.summary(verdicts))
    if not options.names:
        print(report.untried(verdicts))
        (ROOT / "docs" / "parity.md").write_text(report.page(verdicts))
    return any(verdict.status == harness.DIFFERENT for verdict in verdicts)


if __name__ == "__main__":
    sys.exit(main())
