"""jnd's ONNX files against torch's own export of the same model, both in ONNX Runtime."""

import argparse
import tempfile
import warnings

import numpy as np
import onnxruntime
import torch
import transformers

from benchmarks.measure import interleaved, ratio
from jnd import export, models

MINI, RESNET = "sentence-transformers/all-MiniLM-L6-v2", "microsoft/resnet-50"


class FirstOutput(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, *inputs):
        return self.module(*inputs)[0]


def text(*shape):
    ids = np.random.default_rng(0).integers(1000, 20_000, shape)
    lengths = np.linspace(shape[1], shape[1] // 2, shape[0])
    return ids, (np.arange(shape[1]) < lengths[:, None]).astype("int64")


def images(count):
    return (np.random.default_rng(0).standard_normal((count, 3, 224, 224), "f"),)


def runner(path):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    names = [each.name for each in session.get_inputs()]
    return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0]


def runners(name, example, folder):
    """Both files are written for one size, with the batch and a text's length left open."""
    auto = transformers.AutoModel if name == MINI else transformers.AutoModelForImageClassification
    axes = {0: "batch", 1: "length"} if name == MINI else {0: "batch"}
    dynamic = (tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for _ in example),)
    theirs, given = (
        FirstOutput(auto.from_pretrained(name)).eval(),
        tuple(map(torch.tensor, example)),
    )
    torch.onnx.export(theirs, given, f"{folder}/torch.onnx", dynamic_shapes=dynamic, verbose=False)
    shapes = ", ".join([*axes.values(), "..."])
    export.save(f"{folder}/jnd.onnx", models.pretrained(name), *example, shapes=shapes)
    return {each: runner(f"{folder}/{each}.onnx") for each in ("jnd", "torch")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    print("| Model | Input | jnd's file | torch's | Speed |\n|---|---|--:|--:|--:|")
    for name, example, sizes in [
        (MINI, text(2, 9), [text(1, 16), text(32, 64), text(4, 256)]),
        (RESNET, images(2), [images(1), images(8)]),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            run = runners(name, example, folder)
        for inputs in sizes:
            np.testing.assert_allclose(run["jnd"](inputs), run["torch"](inputs), atol=5e-3)
            times = interleaved({k: lambda f=f, x=inputs: f(x) for k, f in run.items()}, rounds)
            cells = [f"{1e3 * np.median(each):.1f} ms" for each in times.values()]
            cells = [name, inputs[0].shape, *cells, ratio(times["torch"], times["jnd"])]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
