"""A loaded ResNet-18 against the one written in jnd: `python -m benchmarks.saved_models`.

Both run under `jax.jit` with the same weights. Each load is timed in a fresh process, after
`import jnd`, with the file in the page cache.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import jax
import numpy as np

import jnd.models
from benchmarks.measure import in_new_process, interleaved, ratio, timed
from jnd import io, nn

FORMS = ["export", "decomposed", "trace", "script", "frozen trace"]


def write_files(folder, shape):
    import torch

    from tests.io.programs.saving import save
    from tests.support.torch_models import resnet18

    module = resnet18()
    torch.save(module.state_dict(), folder / "weights")
    for form in FORMS:
        (folder / form).write_bytes(save(module, [torch.zeros(shape)], form))


def load_seconds(path):
    return timed(lambda: jax.block_until_ready(io.load_model(path)))[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    x = jnd.random.normal(jax.random.key(0), (args.batch, 3, 224, 224))

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        in_new_process(write_files, folder, tuple(x.shape))
        loads = {form: in_new_process(load_seconds, folder / form) for form in FORMS}
        written = jnd.models.resnet18(key=jax.random.key(0))
        models = {"jnd.models": nn.load_state_dict(written, io.load(folder / "weights"))}
        models |= {form: io.load_model(folder / form) for form in FORMS}

    forward = jax.jit(lambda model, x: model(x))
    calls = {
        name: partial(lambda model: forward(model, x).block_until_ready(), model)
        for name, model in models.items()
    }
    expected = calls["jnd.models"]()
    for call in calls.values():
        np.testing.assert_allclose(call(), expected, rtol=1e-3, atol=1e-3)
    times = interleaved(calls, args.rounds)

    print(f"Batch of {args.batch} on {jax.devices()[0].device_kind}\n")
    print("| Model | Load | Forward | Time against jnd.models |\n|---|---|---|---|")
    for name, each in times.items():
        load = f"{loads[name]:.2f} s" if name in loads else ""
        relative = ratio(each, times["jnd.models"])
        print(f"| {name} | {load} | {np.median(each) * 1000:.1f} ms | {relative} |")


if __name__ == "__main__":
    main()
