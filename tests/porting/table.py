"""Runs each architecture through `from_torch`, and writes the table in docs/torch-models.md.

python -m tests.porting.table [part of a name ...]    With names, it only prints their rows.
"""

import collections
import re
import sys
import time
import warnings

import jax
import numpy as np
import timm
import torch
import torchvision
import transformers

from jnd import porting
from jnd.porting._example import flatten
from tests.porting.architectures import ARCHITECTURES
from tests.support.shared import ROOT

PAGE = ROOT / "docs" / "torch-models.md"
TOLERANCE = 1e-3
WAYS = {
    "only the batch": "export, dynamic batch",
    "shapes of the example": "export, fixed sizes",
    "was scripted": "script",
}


def build(make, inputs):
    """Zeros at the start, as in a classifier's head or a residual scale, would hide mistakes."""
    torch.manual_seed(0)
    module = make()
    with torch.no_grad():
        for weight in module.parameters():
            weight += 0.02 * torch.randn_like(weight)
        norms = [
            m for m in module.modules() if isinstance(m, torch.nn.modules.batchnorm._BatchNorm)
        ]
        for norm in norms:
            norm.momentum = 1.0
        if norms:  # With real statistics, the signal neither dies nor explodes on its way.
            module.train()(**inputs(8, 0))
    return module.eval()


def difference(model, module, inputs):
    """The largest difference from torch under jit, as a share of each output's largest value."""
    try:
        with torch.no_grad():
            theirs = flatten(module(**inputs))[1]
    except (AssertionError, RuntimeError, ValueError):
        return "n/a"
    try:
        call = jax.jit(lambda model, x: flatten_arrays(model(**x)))
        arrays = {name: x.numpy() for name, x in inputs.items()}
        try:
            ours, note = call(model, arrays), ""
        except ValueError as error:
            if "depends on the values" not in str(error):
                raise
            ours, note = flatten_arrays(model(**arrays)), ", no jit"
    except ValueError as error:
        if "does not fit the export" not in str(error):
            raise
        print(error, file=sys.stderr)
        return "refused"
    worst = 0.0
    for a, b in zip(ours, (y.numpy().astype(float) for y in theirs), strict=True):
        assert a.shape == b.shape, f"shape {a.shape}, where torch has {b.shape}"
        worst = np.maximum(worst, np.abs(np.asarray(a) - b).max() / (np.abs(b).max() or 1))
    assert worst < TOLERANCE, f"differs by {worst:.0e}"
    return f"{worst:.0e}{note}"


def flatten_arrays(output):
    if isinstance(output, dict | list | tuple):
        parts = output.values() if isinstance(output, dict) else output
        return [x for part in parts for x in flatten_arrays(part)]
    return [output] if hasattr(output, "shape") else []


def row(make, inputs):
    module = build(make, inputs)
    example = inputs(1, 0)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        try:
            model = porting.from_torch(module, **example)
        except ValueError as error:
            print(error, file=sys.stderr)
            return ["refused", "", ""]
    said = " ".join(str(w.message) for w in told if "from_torch" in str(w.message))
    print(said, end="\n" * bool(said), file=sys.stderr)
    way = next((way for words, way in WAYS.items() if words in said), "export")
    cells = [way, difference(model, module, example), difference(model, module, inputs(3, 1))]
    if cells[-1] in ("n/a", "refused"):
        cells[-1] = f"batch: {difference(model, module, inputs(3, 0))}; size: {cells[-1]}"
    return cells


def by_outcome(rows):
    """A table with a line for each library's architectures that fare alike."""
    names, worst = collections.defaultdict(list), collections.defaultdict(float)
    for library, name, way, *cells in rows:
        said = " ".join(cells)
        size = re.search("size: (.*)", said)
        key = (
            library,
            way + ", no jit" * ("no jit" in said),
            size[1] if size else "yes" * bool(said.strip()),
        )
        names[key].append(f"`{name}`")
        worst[key] = max([worst[key], *map(float, re.findall(r"\de[-+]\d+", said))])
    lines = [
        "| Library | Captured by | Another size | Difference | Architectures |",
        "|---" * 5 + "|",
    ]
    for key, each in names.items():
        cells = (*key, f"{worst[key]:.0e}" * bool(key[2]), ", ".join(each))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main(chosen):
    transformers.logging.set_verbosity_error()
    rows, failed = [], []
    for name, entry in ARCHITECTURES.items():
        if chosen and not any(part in name for part in chosen):
            continue
        start = time.perf_counter()
        try:
            cells = row(*entry)
        except Exception as error:
            failed.append(name)
            cells = ["**wrong**", f"{type(error).__name__}: {str(error)[:200]!r}", ""]
        rows.append([*name.split(), *cells])
        print(*rows[-1], f"{time.perf_counter() - start:.0f} s", sep=" | ", flush=True)
        jax.clear_caches()
    if not chosen:
        versions = (
            f"{m.__name__} {m.__version__}" for m in (torch, torchvision, timm, transformers)
        )
        table = f"With {', '.join(versions)}:\n\n{by_outcome(rows)}"
        PAGE.write_text(
            re.sub(r"(?s)(?<=## Results\n\n).*", lambda _: table + "\n", PAGE.read_text())
        )
    return f"wrong: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
