"""Generating text with a pretrained model, against transformers and llama.cpp.

"Writes" is a whole greedy `generate` with no stop token, its short prompt included. It reads every
weight once a token, so memory bandwidth is its limit. "Reads" is one token after a prompt of 512.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import torch
from transformers import AutoModelForCausalLM

import jnd
import jnd.nn.functional as F
from benchmarks.measure import interleaved, ratio
from jnd import models

PROMPT, LONG = "Explain to a child why the sky is blue.", 512
# The arguments of `pretrained`, and llama.cpp's name for such weights.
WEIGHTS = {
    "float32": ({"dtype": "float32"}, "F32"),
    "bfloat16": ({"dtype": "bfloat16"}, "BF16"),
    "8-bit": ({"dtype": "float32", "bits": 8}, "Q8_0"),
    "4-bit": ({"dtype": "float32", "bits": 4}, "Q4_0"),
}


def bandwidth(rounds):
    """The bytes a second of the quickest way to read an array far larger than any cache."""
    ours, theirs = jnd.ones((2**18, 2**10)), torch.ones(2**18, 2**10)
    forms = {
        "torch's sum": theirs.sum,
        "torch's product": lambda: theirs @ theirs[0],
        "jnd's product": lambda: jax.block_until_ready(F.linear(ours[0], ours)),
    }
    return theirs.nbytes / min(map(np.median, interleaved(forms, rounds).values()))


def output_of(*command):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout


class LlamaCpp:
    """A checkout of llama.cpp in which `llama-bench` and `llama-quantize` are built."""

    def __init__(self, checkout, name, folder):
        self.tools, self.folder = Path(checkout, "build/bin"), Path(folder)
        for file in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
            source = Path(huggingface_hub.hf_hub_download(name, file)).parent
        convert = sys.executable, Path(checkout, "convert_hf_to_gguf.py"), source
        output_of(*convert, "--outtype", "f32", "--outfile", self.folder / "F32.gguf")

    def seconds(self, kind, read, written):
        """By its own clock, which leaves out loading and a warm-up."""
        if not (file := self.folder / f"{kind}.gguf").exists():
            output_of(self.tools / "llama-quantize", self.folder / "F32.gguf", file, kind)
        work = "-p", 0, "-n", 0, "-pg", f"{read},{written}"
        options = "-t", len(os.sched_getaffinity(0)), "-r", 1, "-o", "json"
        (result,) = json.loads(output_of(self.tools / "llama-bench", "-m", file, *work, *options))
        return result["avg_ns"] / 1e9


def times_of(weights, args, rival):
    """The model's bytes, and each contender's seconds in each round."""
    settings, kind = WEIGHTS[weights]
    ours = models.pretrained(args.model, **settings)
    ids = np.tile(ours.chat_ids(PROMPT), (args.batch, 1))
    generate = functools.partial(models.generate, ours, stop_tokens=())
    forms = {
        "writes": lambda: np.asarray(generate(ids, args.tokens)),
        "reads": lambda: np.asarray(generate(np.resize(ids, (1, LONG)), 1)),
    }
    if "bits" not in settings:
        theirs = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, weights))
        theirs.generation_config.eos_token_id = None
        inputs = {"inputs": torch.tensor(ids), "attention_mask": torch.ones(ids.shape)}
        forms["transformers"] = lambda: theirs.generate(**inputs, max_new_tokens=args.tokens)
    if weights == "float32":  # In bfloat16 the two round differently, and part at a near tie.
        np.testing.assert_array_equal(forms["writes"](), forms["transformers"]())
    rounds = []
    for _ in range(args.rounds):
        rounds.append({name: each[0] for name, each in interleaved(forms, 1).items()})
        if rival:
            rounds[-1]["rival writes"] = rival.seconds(kind, ids.shape[1], args.tokens - 1)
            rounds[-1]["rival reads"] = rival.seconds(kind, LONG, 0)
    size = sum(x.nbytes for x in jax.tree.leaves(ours))
    return size, {name: np.array([each[name] for each in rounds]) for name in rounds[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS, default=list(WEIGHTS))
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--llama-cpp", help=LlamaCpp.__doc__)
    args = parser.parse_args()
    if args.llama_cpp and args.batch > 1:
        parser.error("llama-bench writes one sequence at a time")
    most = bandwidth(args.rounds)
    print(
        f"| Weights | Writes, tokens/s | Share of {most / 1e9:.0f} GB/s | Against transformers "
        "| Against llama.cpp | Reads, tokens/s | Against llama.cpp |\n|---|--:|--:|--:|--:|--:|--:|"
    )
    with tempfile.TemporaryDirectory() as folder:
        rival = args.llama_cpp and LlamaCpp(args.llama_cpp, args.model, folder)
        for weights in args.weights:
            size, times = times_of(weights, args, rival)
            rate = args.tokens / np.median(times["writes"])
            against = {
                name: ratio(times[name], times[own]) if name in times else ""
                for name, own in [
                    ("transformers", "writes"),
                    ("rival writes", "writes"),
                    ("rival reads", "reads"),
                ]
            }
            print(
                f"| {weights} | {args.batch * rate:.0f} | {size * rate / most:.0%} "
                f"| {against['transformers']} | {against['rival writes']} "
                f"| {LONG / np.median(times['reads']):.0f} | {against['rival reads']} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
