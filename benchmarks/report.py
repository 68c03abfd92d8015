"""The benchmark's tables and its chart."""

import numpy as np

from benchmarks.compare import WORK
from benchmarks.measure import MB, ratio

RIVALS = {"torch": ("torch",), "Flax or Equinox": ("flax", "equinox"), "Flax": ("flax",)}


def best(result, prefixes):
    """The name of the fastest form of these libraries, if any ran."""
    names = [name for name in result["times"] if name.startswith(prefixes)]
    return min(names, key=lambda name: np.median(result["times"][name]), default=None)


def table(heading, rows):
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def details(results, rate):
    """Every form of every contender."""
    rows = []
    for work, result in results.items():
        for name, times in result["times"].items():
            rows.append(
                [
                    WORK[work].title if name == "jnd" else "",
                    name,
                    f"{np.median(times) * 1e3:.1f}",
                    "" if name == "jnd" else ratio(times, result["times"]["jnd"]),
                    f"{result['flops'] / np.median(times) / rate:.0%}",
                    f"{result['compile'][name]:.1f}",
                    f"{result['memory'][name] / MB:.0f}",
                ]
            )
    heading = ["Work", "Form", "ms", "jnd's speed", "Of matmul rate", "Compile, s", "Peak, MB"]
    return table(heading, rows)


def overview(runs):
    """jnd against the best form of each rival, under each allocator."""
    rows = []
    for work in next(iter(runs.values()))[0]:
        for allocator, (results, _, _) in runs.items():
            result, row = results[work], [WORK[work].title, allocator]
            times, compiling = result["times"], result["compile"]
            row.append(f"{np.median(times['jnd']) * 1e3:.0f}")
            for prefixes in RIVALS.values():
                name = best(result, prefixes)
                row.append(ratio(times[name], times["jnd"]) if name else "")
            row.append(f"{compiling['jnd'] / compiling['flax']:.1f}×" if "flax" in times else "")
            rows.append(row)
    heading = ["Work", "Allocator", "ms", *(f"Against {rival}" for rival in RIVALS)]
    return table([*heading, "Compile time, of Flax's"], rows)


def chart(results, path):
    """Each library's time as a multiple of jnd's, with its range over the rounds."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1 + 0.9 * len(results)), layout="constrained")
    axis = figure.subplots()
    for place, library in enumerate(["torch", "flax", "equinox"]):
        if not all(best(result, library) for result in results.values()):
            continue
        each = np.array(
            [r["times"][best(r, library)] / r["times"]["jnd"] for r in results.values()]
        )
        middle = np.median(each, 1)
        spread = [middle - each.min(1), each.max(1) - middle]
        rows = np.arange(len(each)) + (place - 1) * 0.27
        bars = axis.barh(rows, middle - 1, 0.25, 1, xerr=spread, label=library, ecolor="0.4")
        for bar, value, end in zip(bars, middle, each.max(1), strict=True):
            axis.text(max(end, 1) * 1.03, bar.get_center()[1], f"{value:.2f}×", va="center", size=8)
    axis.axvline(1, color="black", linewidth=1)
    axis.set_xscale("log", base=2)
    axis.xaxis.set_major_formatter("{x:g}×")
    axis.margins(x=0.12)
    axis.set_yticks(range(len(results)), [WORK[work].title for work in results])
    axis.invert_yaxis()
    axis.set_xlabel("jnd's speed against each; left of the line, jnd is slower")
    axis.legend()
    figure.savefig(path, dpi=110, metadata={})
