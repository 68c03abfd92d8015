"""Whole jobs, each timed from a fresh process to its answer, with default settings on both sides.

The rival is what a user of transformers would write. Downloads and the first build of jnd's kernels
are not timed. The texts are runs of words from Python's own manual.
"""

import argparse
import importlib.util
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

ROOT = Path(__file__).parents[1]
ENCODER = "sentence-transformers/all-MiniLM-L12-v2"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Explain to a child why the sky is blue."
# The title, the model, the number of samples and the target of each job.
JOBS = {
    "embed": ("Embed {:,} sentences of 4 to 90 words", ENCODER, 2000, 1.3),
    "embed_each": ("Embed {:,} of them, one call each", ENCODER, 60, 1.0),
    "fine_tune": ("Fine-tune MiniLM on {:,} of them", ENCODER, 640, 1.0),
    "lora": ("LoRA on SmolLM2 with {:,} chats, then one reply", CHAT, 200, 1.0),
    "generate": ("`jnd generate`, run for the second time", CHAT, 0, 2.0),
    "classify": ("`jnd classify`, run for the second time", "microsoft/resnet-50", 0, 2.0),
    "transcribe": ("`jnd transcribe`, run for the second time", "openai/whisper-tiny", 0, 2.0),
}


def samples_for(job, count):
    words, rng = re.findall(r"[A-Za-z]+[,.]?", " ".join(topics.values())), random.Random(0)

    def text(least, most):
        first = rng.randrange(len(words) - most)
        return " ".join(words[first : first + rng.randint(least, most)])

    if job != "lora":
        return [[(sentence := text(4, 90)), int("object" in sentence)] for _ in range(count)]
    turns = (("user", 4, 40), ("assistant", 4, 90))
    return [
        [{"role": role, "content": text(*span)} for role, *span in turns * rng.choice([1, 1, 1, 2])]
        for _ in range(count)
    ]


def run(*arguments):
    """The seconds, the peak bytes of memory and the output of a new Python process."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        command = [sys.executable, "-m", *map(str, arguments)]
        process = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        output.seek(0), errors.seek(0)
        if process.returncode:
            raise RuntimeError(f"{' '.join(command[2:])} failed:\n{errors.read()[-3000:]}")
        return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), output.read()


def check_same(job, ours, theirs):
    """Raise unless both did the same work. Training shuffles and drops out by its own draws."""
    if job.startswith("embed"):
        pairs = zip(json.loads(ours), json.loads(theirs), strict=True)
        is_same = max(abs(a - b) for a, b in pairs) < 1e-3
    elif job in ("fine_tune", "lora"):
        a, b = json.loads(ours)["loss"], json.loads(theirs)["loss"]
        is_same = abs(a - b) < 0.25 * b
    else:  # In bfloat16 two replies part at the first near tie.
        is_same = theirs.strip()[:20] in ours
    if not is_same:
        raise RuntimeError(f"{job}: jnd gave {ours[:300]!r}, and torch {theirs[:300]!r}")


def row(job, args, folder, loaded):
    title, model, count, target = JOBS[job]
    scripts = [f"benchmarks.contenders.jobs_with_{name}" for name in ("jnd", "torch")]
    if count:
        count, data = max(1, round(count * args.size)), folder / f"{job}.json"
        data.write_text(json.dumps(samples_for(job, count)))
        more = ["float32"] * (job == "lora" and args.float32)
        title += ", in float32" * len(more)
        commands = [(script, job, model, data, *more) for script in scripts]
        before = [(script, "load", model, data) for script in scripts if model not in loaded]
        loaded.add(model)
    else:
        given = {"generate": PROMPT, "classify": args.photo, "transcribe": args.speech}[job]
        before = commands = [("jnd", job, given, "--model", model), (scripts[1], job, model, given)]
    for command in before:
        run(*command)
    rounds = [[run(*command) for command in commands] for _ in range(args.rounds)]
    (_, _, ours), (_, _, theirs) = rounds[0]
    check_same(job, ours, theirs)
    seconds, memory = (
        [statistics.median(each[side][i] for each in rounds) for side in (0, 1)] for i in (0, 1)
    )
    return [
        title.format(count),
        *(f"{x:.1f} s" for x in seconds),
        f"{seconds[1] / seconds[0]:.2f}×",
        f"{target:.1f}×",
        *(f"{x / 2**30:.1f} GiB" for x in memory),
    ]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jobs", description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--size", type=float, default=1, help="times as many samples, such as 10")
    parser.add_argument(
        "--float32",
        action="store_true",
        help="train SmolLM2 in it, since torch is slow in the file's bfloat16 on most CPUs",
    )
    parser.add_argument("--rounds", type=int, default=1)
    photo = Path(importlib.util.find_spec("sklearn").origin).with_name("datasets") / "images"
    parser.add_argument("--photo", type=os.path.abspath, default=photo / "china.jpg")
    speech = ROOT.parent / "shared/data/speech/jfk.flac"
    parser.add_argument("--speech", type=os.path.abspath, default=speech)
    args = parser.parse_args()
    if args.size <= 0 or args.rounds < 1:
        parser.error("--size and --rounds must be above 0")
    print("| Job | jnd | torch | Speed | Target | jnd's memory | torch's |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    loaded = set()
    with tempfile.TemporaryDirectory() as folder:
        for job in args.jobs:
            if job == "transcribe" and not os.path.exists(args.speech):
                print("transcribe is left out: name a recording with --speech", file=sys.stderr)
            else:
                print(f"| {' | '.join(row(job, args, Path(folder), loaded))} |", flush=True)


if __name__ == "__main__":
    main()
