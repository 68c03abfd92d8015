"""jnd against torch, ONNX Runtime, OpenVINO, Flax NNX and Equinox, on any accelerator there is."""

import argparse
import os

from benchmarks import compare, compare_families, report
from benchmarks.families import FAMILIES
from benchmarks.measure import in_new_process

DTYPES = ("float32", "bfloat16")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    everything, rivals = [*FAMILIES, *compare.WORK], compare.LIBRARIES[1:]
    parser.add_argument("--work", nargs="+", choices=everything, default=everything)
    parser.add_argument("--allocator", nargs="+", choices=["tuned", "default"], default=["default"])
    parser.add_argument(
        "--dtype", nargs="+", choices=DTYPES, default=DTYPES, help="of the families"
    )
    parser.add_argument("--against", nargs="*", choices=rivals, default=rivals)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--chart", metavar="PNG", help="draw the families' ratios")
    args = parser.parse_args()
    # JAX would otherwise take most of a GPU's memory before torch gets any.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    skip = {"torch compile"} if args.no_compile else set()
    for allocator in args.allocator:
        # The allocator must be set before any thread starts, so each part has a new process.
        tuned = allocator == "tuned"
        print(f"\n# The {allocator} allocator, for every contender\n")
        names = [name for name in args.work if name in FAMILIES]
        for dtype in args.dtype if names else ():
            times = in_new_process(
                compare_families.run, tuned, names, dtype, args.against, args.rounds
            )
            print(f"In {dtype}:\n\n{report.families(times)}\n", flush=True)
            if args.chart and (allocator, dtype) == (args.allocator[0], args.dtype[0]):
                report.chart(times, args.chart)
        if names := [name for name in args.work if name in compare.WORK]:
            options = (names, ["jnd", *args.against], skip, args.rounds)
            results, rate, device = in_new_process(compare.run, tuned, *options)
            print(f"\n{report.overview(results)}\n\n{device}, matmul at {rate / 1e9:.0f} GFLOP/s\n")
            print(report.details(results, rate), flush=True)


if __name__ == "__main__":
    main()
