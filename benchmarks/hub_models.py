"""Frozen models from the Hub against torch, ONNX Runtime and OpenVINO, and a step of AdamW."""

import argparse
import functools
import warnings
from typing import NamedTuple

import jax
import numpy as np
import optax
import torch
import transformers

import jnd.nn.functional as F
from benchmarks import report
from benchmarks.contenders import LEARNING_RATE, WEIGHT_DECAY, with_runtimes
from benchmarks.measure import MB, in_new_process, interleaved, memory, ratio, timed
from jnd import models, nn, porting, training

MINI, SMOL = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"


class Work(NamedTuple):
    title: str
    name: str
    shape: tuple[int, ...]
    is_text: bool = False
    is_converted: bool = False


WORK = {
    "minilm-1": Work("MiniLM-L6, 1 × 16 tokens", MINI, (1, 16), True),
    "minilm-32": Work("MiniLM-L6, 32 × 64 tokens", MINI, (32, 64), True),
    "bert": Work("BERT base, 4 × 128 tokens", "google-bert/bert-base-uncased", (4, 128), True),
    "dinov2": Work("DINOv2 small, 2 images", "facebook/dinov2-small", (2, 3, 224, 224)),
    "resnet-50": Work("ResNet-50, 1 image", "microsoft/resnet-50", (1, 3, 224, 224)),
    "mpnet": Work(
        "MPNet by from_torch, 4 × 64 tokens",
        "sentence-transformers/all-mpnet-base-v2",
        (4, 64),
        True,
        True,
    ),
    "wav2vec2": Work(
        "wav2vec 2.0 by from_torch, 3 s", "facebook/wav2vec2-base-960h", (1, 48_000), False, True
    ),
}


class FirstOutput(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)[0]


def inference(work, rounds):
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(0)
    x = (
        rng.integers(1000, 20_000, work.shape)
        if work.is_text
        else rng.standard_normal(work.shape, "f")
    )
    classifies = "resnet" in work.name
    auto = transformers.AutoModelForImageClassification if classifies else transformers.AutoModel
    theirs, given = FirstOutput(auto.from_pretrained(work.name)).eval(), torch.tensor(x)
    if work.is_converted:
        model = porting.from_torch(theirs, given)
    else:
        model = models.pretrained(work.name, **{} if classifies else {"head": "none"})
    run = functools.partial(jax.jit(lambda model, x: model(x)), nn.freeze(model), jax.device_put(x))
    forms = {
        "jnd": lambda: np.asarray(run()),
        "torch": torch.no_grad()(lambda: theirs(given).numpy()),
    }
    forms |= with_runtimes.forms(theirs, x)
    results = {name: f() for name, f in forms.items()}
    for name, result in results.items():
        np.testing.assert_allclose(result, results["torch"], atol=5e-3, err_msg=name)
    return interleaved(forms, rounds)


def step_of(library):
    ids = np.random.default_rng(0).integers(49_000, size=(2, 513))
    if library == "torch":
        module = transformers.AutoModelForCausalLM.from_pretrained(
            SMOL, dtype=torch.float32
        ).train()
        adamw = torch.optim.AdamW(
            module.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
        )

        def step():
            adamw.zero_grad()
            logits = module(torch.tensor(ids[:, :-1]), use_cache=False).logits
            loss = torch.nn.functional.cross_entropy(
                logits.flatten(0, 1), torch.tensor(ids[:, 1:]).flatten()
            )
            del logits
            loss.backward()
            adamw.step()
            return loss.item()

        return step
    adamw = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    state = training.TrainState.create(
        models.pretrained(SMOL, dtype="float32"), adamw, key=jax.random.key(0)
    )
    compiled = training.make_step(
        lambda y, t: F.cross_entropy(y.flatten(0, 1), t.flatten()), metrics={}
    )

    def step():
        nonlocal state
        state, scores = jax.block_until_ready(compiled(state, (ids[:, :-1], ids[:, 1:])))
        return float(scores["loss"])

    return step


def peak_of_steps(library):
    """The whole process's, so each library has one of its own."""
    step = step_of(library)
    return [step(), step()], memory("VmHWM")


def steps(rounds):
    forms = {library: step_of(library) for library in ("jnd", "torch")}
    return timed(forms["jnd"])[0], interleaved(forms, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=[*WORK, "step"], default=[*WORK, "step"])
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    rows, speeds = [], []
    for work in (WORK[name] for name in args.work if name in WORK):
        times = in_new_process(inference, work, args.rounds)
        rivals = [report.best(times, names) for names in (("torch",), report.RUNTIMES)]
        speeds.append(np.median(min(rivals, key=np.median) / times["jnd"]))
        rows.append(
            [
                work.title,
                f"{np.median(times['jnd']) * 1e3:.1f}",
                *(ratio(each, times["jnd"]) for each in rivals),
            ]
        )
    if rows:
        print(
            report.table(
                ["Model", "jnd's ms", "Against torch", "Against ONNX Runtime or OpenVINO"], rows
            )
        )
        mean = np.exp(np.log(speeds).mean())
        print(f"\nAgainst the fastest: {mean:.2f}×, and {min(speeds):.2f}× at worst")
    if "step" in args.work:
        (ours, peak), (theirs, their_peak) = (
            in_new_process(peak_of_steps, name) for name in ("jnd", "torch")
        )
        np.testing.assert_allclose(ours, theirs, rtol=1e-2)
        first, times = in_new_process(steps, min(args.rounds, 3))
        print(
            f"\nA step of AdamW on SmolLM2-135M, 2 × 512 tokens: {np.median(times['jnd']):.1f} s "
            f"({first:.0f} s the first time), {ratio(times['torch'], times['jnd'])} torch's speed, "
            f"with a peak of {peak / MB:.0f} MiB against {their_peak / MB:.0f}"
        )


if __name__ == "__main__":
    main()
