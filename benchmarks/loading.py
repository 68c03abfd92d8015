"""Loading checkpoints, against `torch.load`: `python -m benchmarks.loading`.

Each figure is the best of several fresh processes, with the file in the page cache. Memory is how
far the process's peak rose during the load, which needs Linux.
"""

import argparse
import tempfile
import time
from pathlib import Path

from benchmarks.measure import MB, in_new_process, memory


def write_files(folder, megabytes, tensors):
    import torch
    from safetensors.torch import save_file

    weights = {f"layer{i}.weight": torch.rand(1024, 1024) for i in range(megabytes // 4)}
    torch.save(weights, folder / "zip.pt")
    torch.save(weights, folder / "legacy.pt", _use_new_zipfile_serialization=False)
    save_file(weights, folder / "model.safetensors")
    for count in (tensors, 10 * tensors):
        torch.save({f"t{i}": torch.rand(16) for i in range(count)}, folder / f"{count}.pt")
    torch.save({"x": torch.rand(16)}, folder / "warm.pt")


def measure(library, path, options):
    """The seconds and the bytes that one load takes, once the library has started up."""
    if library == "torch":
        from torch import load
    else:
        import jax

        from jnd import io

        def load(path, **options):
            return jax.block_until_ready(io.load(path, **options))

    load(path.with_name("warm.pt"))
    before, start = memory("VmRSS"), time.perf_counter()
    loaded = load(path, **options)
    seconds = time.perf_counter() - start
    del loaded  # Freeing is not part of loading.
    return seconds, memory("VmHWM") - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1024, help="size of the large checkpoint")
    parser.add_argument("--tensors", type=int, default=2000, help="tensors in the smaller file")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        in_new_process(write_files, folder, args.megabytes, args.tensors)

        def row(library, file, **options):
            path = folder / file
            runs = [in_new_process(measure, library, path, options) for _ in range(args.repeats)]
            seconds, peak = min(s for s, _ in runs), max(p for _, p in runs)
            label = f"{library} {file} {options or ''}"
            print(f"{label:52} {seconds * 1000:8.1f} ms {peak / MB:8.1f} MB", flush=True)
            return seconds, peak / path.stat().st_size

        for file in ("zip.pt", "legacy.pt"):
            (theirs, _), (ours, peak) = row("torch", file), row("jnd", file)
            print(f"  {theirs / ours:.2f}x torch's speed, peak {peak:.2f}x the file's size")
        row("jnd", "zip.pt", verify=False)
        row("jnd", "model.safetensors")
        for file in ("zip.pt", "model.safetensors"):
            row("jnd", file, key="layer0.weight")
        for library in ("torch", "jnd"):
            few, many = (row(library, f"{n}.pt")[0] for n in (args.tensors, 10 * args.tensors))
            print(f"  ten times the tensors takes {many / few:.1f}x as long")


if __name__ == "__main__":
    main()
