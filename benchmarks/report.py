"""The benchmark's tables and its chart."""

import numpy as np

from benchmarks.compare import WORK
from benchmarks.measure import MB, ratio

RUNTIMES = ("onnxruntime", "openvino")
RIVALS = {
    "torch": ("torch",),
    "ONNX Runtime or OpenVINO": RUNTIMES,
    "Flax or Equinox": ("flax", "equinox"),
}
# The families' columns: the kind of pass, and whom jnd is compared with.
COLUMNS = {
    "Forward, against torch": ("forward", ("torch",)),
    "Gradient, against torch": ("gradient", ("torch",)),
    "Forward, against ONNX Runtime or OpenVINO": ("forward", RUNTIMES),
}


def best(times, prefixes):
    """The times of the fastest form of these libraries, if any ran."""
    return min((times[n] for n in times if n.startswith(prefixes)), key=np.median, default=None)


def speeds(times):
    """For each column that was run, jnd's speed in each round of each family."""
    columns = {
        column: {
            title: theirs / each["jnd"]
            for (title, which), each in times.items()
            if which == kind and (theirs := best(each, prefixes)) is not None
        }
        for column, (kind, prefixes) in COLUMNS.items()
    }
    return {column: found for column, found in columns.items() if found}


def families(times):
    """The geometric mean and the worst case, and then every family."""
    columns = speeds(times)
    medians = [np.median([*found.values()], 1) for found in columns.values()]
    rows = [
        ["**Geometric mean**", "", *(f"**{np.exp(np.log(m).mean()):.2f}×**" for m in medians)],
        ["**Worst**", "", *(f"**{m.min():.2f}×**" for m in medians)],
    ]
    for title in dict.fromkeys(title for title, _ in times):
        own = (np.median(times[title, kind]["jnd"]) * 1e3 for kind in ("forward", "gradient"))
        ratios = (ratio(found[title], 1) for found in columns.values())
        rows.append([title, " / ".join(f"{ms:.0f}" for ms in own), *ratios])
    return table(["Family", "jnd's ms", *columns], rows)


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


def overview(results):
    """jnd against the best form of each rival."""
    rows = []
    for work, result in results.items():
        times, compiling = result["times"], result["compile"]
        row = [WORK[work].title, f"{np.median(times['jnd']) * 1e3:.0f}"]
        for prefixes in RIVALS.values():
            theirs = best(times, prefixes)
            row.append("" if theirs is None else ratio(theirs, times["jnd"]))
        row.append(f"{compiling['jnd'] / compiling['flax']:.1f}×" if "flax" in times else "")
        rows.append(row)
    heading = ["Work", "jnd's ms", *(f"Against {rival}" for rival in RIVALS)]
    return table([*heading, "Compile time, of Flax's"], rows)


def chart(times, path):
    """jnd's speed on each family, with its range over the rounds."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.5 + 0.25 * len(times)), layout="constrained")
    axis = figure.subplots()
    for place, (column, found) in enumerate(speeds(times).items()):
        each = np.array([*found.values()])
        middle = np.median(each, 1)
        spread = [middle - each.min(1), each.max(1) - middle]
        rows = np.arange(len(each)) + (place - 1) * 0.27
        axis.barh(rows, middle - 1, 0.25, 1, xerr=spread, label=column, ecolor="0.6")
        axis.set_yticks(range(len(found)), list(found))
    axis.axvline(1, color="black", linewidth=1)
    axis.set_xscale("log", base=2)
    axis.xaxis.set_major_formatter("{x:g}×")
    axis.invert_yaxis()
    axis.set_xlabel("jnd's speed; left of the line, jnd is slower")
    figure.legend(loc="outside upper center")
    figure.savefig(path, dpi=100, metadata={})
