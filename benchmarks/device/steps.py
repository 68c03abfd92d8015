"""One row of the device benchmark: python -m benchmarks.device.steps resnet|gpt float32|bfloat16

It prints the row again whenever it knows more, so a run that is stopped leaves what it had.
"""

import importlib
import json
import sys

import jax
import numpy as np

import jnd
from benchmarks.device.work import sized_for
from benchmarks.measure import interleaved

# For the first loss, and for how far the first step lowers it. TF32 and bfloat16 round that much.
TOLERANCES = np.array([0.02, 0.2])


def started(library, name, work, half):
    """A library's step, and what its first two losses show."""
    step = getattr(importlib.import_module(f"benchmarks.device.with_{library}"), name)(work, half)
    first, second = float(step()), float(step())
    return step, np.array([first, first - second])


def main(name, dtype):
    jnd.tune_cpu()
    work = sized_for(jax.local_devices()[0], name)
    row = {"title": work.title, "seconds": {}, "absent": {}, "wrong": []}
    steps, losses = {}, {}

    def show():
        print(f"\nrow: {json.dumps(row)}", flush=True)

    show()
    steps["jnd"], losses["jnd"] = started("jnd", name, work, dtype == "bfloat16")
    for rival in ("torch", "flax"):
        row["seconds"] = {k: v[0] for k, v in interleaved(steps, 1).items()}
        show()
        try:
            steps[rival], losses[rival] = started(rival, name, work, dtype == "bfloat16")
        except Exception as error:  # Such as a lack of the library, of the device or of memory.
            cause = " ".join(str(error).split())
            row["absent"][rival] = f"it is left out. {type(error).__name__}: {cause:.300}"
            continue
        if not (abs(losses["jnd"] - losses[rival]) <= TOLERANCES * abs(losses[rival])).all():
            row["wrong"].append(
                f"the first loss and its fall are {losses['jnd']}, but {losses[rival]} in {rival}"
            )
    print("The first loss and its fall:", losses)
    rounds = []
    for _ in range(5):
        rounds.append(interleaved(steps, 1))
        row["seconds"] = {k: np.median([each[k] for each in rounds]) for k in steps}
        show()


if __name__ == "__main__":
    main(*sys.argv[1:])
