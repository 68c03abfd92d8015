"""Check and time jnd on the default device, and write one report.

Each part is a process of its own. So a hang or a crash costs only that part, and this process never
holds the accelerator, which a TPU would refuse to share.
"""

import argparse
import collections
import contextlib
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROWS = [(work, dtype) for dtype in ("float32", "bfloat16") for work in ("gpt", "resnet")]
RIVALS = {"flax": "Flax", "torch": "torch"}
# The share of the time by which each part must have ended. What one leaves goes to the next.
DOCTOR_ENDS, BENCHMARK_ENDS = 0.35, 0.8
GRACE = 5  # The seconds that an interrupted process gets to say what it has.


class Finished(NamedTuple):
    status: int | None  # None if it ran out of time.
    output: str


class Section(NamedTuple):
    verdict: str  # Starts with "passed", "incomplete" or "FAILED".
    text: str = ""


def python(arguments, deadline):
    """Run this Python offline until the deadline, and then stop it with all that it started."""
    # JAX would otherwise take most of a GPU's memory, and leave none to torch or other workers.
    env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}
    env |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        child = subprocess.Popen([sys.executable, *arguments], env=env, process_group=0, **streams)
        status = None
        try:
            status = child.wait(max(deadline - GRACE - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(GRACE)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
        log.seek(0)
        return Finished(status, log.read())


def quoted(output, lines=150):
    kept = output.strip().splitlines()
    cut = [f"({len(kept) - lines} earlier lines are left out)"] if len(kept) > lines else []
    return "\n".join(["````text", *cut, *kept[-lines:], "````"])


def doctor(deadline):
    status, output = python(["-m", "jnd", "doctor", "--check"], deadline)
    if missing := re.search(r"^ModuleNotFoundError: (.*)", output, re.M):
        verdict = f"FAILED: {missing[1]}. Install jnd for {sys.executable}, or give PYTHON="
    elif status is None and not re.search("^(FAILED|problem)", output, re.M) and "\nok " in output:
        verdict = "incomplete: it ran out of time"
    else:
        verdict = {0: "passed", None: "FAILED, and ran out of time"}.get(status, "FAILED")
    return Section(verdict, quoted(output))


def benchmark(deadline):
    head = ["Step", "Arithmetic", "jnd", *RIVALS.values()]
    table, notes, verdicts = [head, ["---"] * len(head)], {}, []
    for i, (work, dtype) in enumerate(ROWS):
        # A row may take twice its share, so that a slow compiler still leaves some whole rows.
        now = time.monotonic()
        ends = min(deadline, now + 2 * (deadline - now) / (len(ROWS) - i))
        status, output = python(["-m", "benchmarks.device.steps", work, dtype], ends)
        row = {"title": work, "seconds": {}, "absent": {}, "wrong": []}
        for line in re.findall(r"^row: (\{.*\})$", output, re.M):
            row = json.loads(line)
        table.append([row["title"], dtype, *cells(row["seconds"])])
        notes |= {f"- {RIVALS[name]}: {why}": None for name, why in row["absent"].items()}
        notes |= {f"- {row['title']}, {dtype}: {why}": None for why in row["wrong"]}
        if status not in (0, None):
            notes[f"\n{row['title']}, {dtype}, failed:\n\n{quoted(output, 30)}\n"] = None
        if status not in (0, None) or row["wrong"]:
            verdicts.insert(0, "FAILED")
        elif status is None:
            notes[f"- {row['title']}, {dtype}: it ran out of time."] = None
            verdicts.append("incomplete: it ran out of time")
        elif row["absent"]:
            verdicts.append(f"incomplete: without {' and '.join(map(RIVALS.get, row['absent']))}")
    method = "The median time of a training step. In brackets: that time divided by jnd's."
    rows = "\n".join(f"| {' | '.join(each)} |" for each in table)
    return Section([*verdicts, "passed"][0], "\n\n".join([method, rows, "\n".join(notes)]))


def cells(seconds):
    def cell(name):
        ratio = f" ({seconds[name] / seconds['jnd']:.2f})" if name != "jnd" else ""
        return f"{1000 * seconds[name]:.1f} ms{ratio}"

    return [cell(name) if name in seconds else "" for name in ("jnd", *RIVALS)]


def core_tests(paths, workers, deadline):
    if not importlib.util.find_spec("pytest"):
        return Section("incomplete: pytest is not installed, so no test was run")
    options = ["-v", "--tb=short", "-rfE", "--color=no", "-p", "no:cacheprovider"]
    if workers > 1 and importlib.util.find_spec("xdist"):
        options += ["-n", str(workers)]
    status, output = python(["-m", "pytest", *options, *paths], deadline)
    # The line for each test, since a run that is stopped may never print its summary.
    lines = re.findall(r"^(?:\[gw\d+\] \[ *\d+%\] \w+ .*|\S+::.* \[ *\d+%\])", output, re.M)
    found = [(re.search(r"\b(PASSED|FAILED|ERROR|SKIPPED)\b", line), line) for line in lines]
    counts = collections.Counter(word[1].lower() for word, _ in found if word)
    tally = ", ".join(f"{n} {word}" for word, n in counts.items()) or "none ran"
    failures = [line for word, line in found if word and word[1] in ("FAILED", "ERROR")]
    if failures or status not in (0, None):
        return Section(f"FAILED: {tally}", f"{quoted(chr(10).join(failures))}\n\n{quoted(output)}")
    if status is None:
        total = re.search(r"(\d+) (?:selected|items?\]|items?$)", output, re.M)
        return Section(f"incomplete: it ran out of time. Of {total[1] if total else '?'}: {tally}")
    return Section(f"passed: {tally}")


def test_workers(facts):
    """One process for a TPU, which takes no more, and few for a GPU, whose memory they share."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return 1 if re.search(r"^devices .*tpu", facts, re.M | re.I) else min(cores or 1, 8)


def write(path, sections, seconds):
    lines = ["# jnd on this machine", "", f"With `{sys.executable}`, in {seconds:.0f} s.", ""]
    lines += [f"- {title}: {section.verdict}" for title, section in sections.items()]
    lines += [
        f"\n## {title}\n\n{part.text.strip()}" for title, part in sections.items() if part.text
    ]
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text("\n".join(lines) + "\n", encoding="utf-8")
    partial.replace(path)


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device", description=__doc__)
    parser.add_argument("--tests", nargs="+", required=True, metavar="PATH")
    parser.add_argument("--report", type=Path, default=Path("device-report.md"))
    parser.add_argument("--minutes", type=float, default=8, help="at most (%(default)s)")
    args = parser.parse_args(argv)
    if sys.version_info < (3, 11):  # noqa: UP036
        parser.error(f"jnd needs Python 3.11, and {sys.executable} is older. Give PYTHON=")
    if args.report.is_dir() or not os.access(args.report.parent, os.W_OK):
        parser.error(f"the report cannot be written to {args.report}")
    start, seconds = time.monotonic(), 60 * args.minutes - GRACE
    sections = {}
    parts = {
        "Doctor": lambda: doctor(start + DOCTOR_ENDS * seconds),
        "Benchmark": lambda: benchmark(start + BENCHMARK_ENDS * seconds),
        "Core tests": lambda: core_tests(
            args.tests, test_workers(sections["Doctor"].text), start + seconds
        ),
    }
    sections |= dict.fromkeys(parts, Section("incomplete: not run"))
    for title, run in parts.items():
        print(f"{title}: ", end="", flush=True)
        sections[title] = run()
        print(sections[title].verdict, flush=True)
        write(args.report, sections, time.monotonic() - start)
        if not re.search(r"^devices +\d", sections["Doctor"].text, re.M):
            break  # jnd or JAX does not start, so the rest would only repeat that.
    print(f"The report is in {args.report}")
    return any(section.verdict.startswith("FAILED") for section in sections.values())


if __name__ == "__main__":
    sys.exit(main())
