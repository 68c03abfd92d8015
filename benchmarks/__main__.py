"""jnd against Flax NNX, Equinox and torch, on the accelerator if there is one."""

import argparse
import os

from benchmarks import compare, report
from benchmarks.measure import in_new_process


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--work", nargs="+", choices=compare.WORK, default=list(compare.WORK))
    allocators, rivals = ["tuned", "default"], compare.LIBRARIES[1:]
    parser.add_argument("--allocator", nargs="+", choices=allocators, default=allocators)
    parser.add_argument("--against", nargs="*", choices=rivals, default=rivals)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--chart", metavar="PNG", help="draw the first allocator's ratios")
    args = parser.parse_args()
    # JAX would otherwise take most of a GPU's memory before torch gets any.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    runs, skip = {}, {"torch compile"} if args.no_compile else set()
    for allocator in args.allocator:
        # The allocator must be set before any thread starts.
        options = (args.work, ["jnd", *args.against], skip, args.rounds)
        runs[allocator] = in_new_process(compare.run, allocator == "tuned", *options)
        results, rate, device = runs[allocator]
        print(f"\n{device}, {allocator} allocator, matmul at {rate / 1e9:.0f} GFLOP/s\n")
        print(report.details(results, rate), flush=True)
    print(f"\n{report.overview(runs)}")
    if args.chart:
        report.chart(runs[args.allocator[0]][0], args.chart)


if __name__ == "__main__":
    main()
