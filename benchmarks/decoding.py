"""Generating text with a pretrained model, against transformers.

Each contender's whole `generate` is timed, reading the prompt included, and decodes greedily with
no stop token. Decoding reads every weight once a token, so memory bandwidth is its limit.
"""

import argparse

import jax
import numpy as np
import torch
from transformers import AutoModelForCausalLM

import jnd
import jnd.nn.functional as F
from benchmarks.measure import interleaved, ratio, timed
from jnd import models

PROMPT = "Explain to a child why the sky is blue."


def readers() -> tuple[dict, int]:
    """Ways to read an array far larger than any cache, and its bytes. The quickest counts."""
    ours, theirs = jnd.ones((2**18, 2**10)), torch.ones(2**18, 2**10)
    forms = {
        "read, torch's sum": theirs.sum,
        "read, torch's product": lambda: theirs @ theirs[0],
        "read, jnd's product": lambda: jax.block_until_ready(F.linear(ours[0], ours)),
    }
    return forms, theirs.nbytes


def row(name: str, dtype: str, batch: int, tokens: int, rounds: int) -> list[str]:
    ours = models.pretrained(name, dtype=dtype)
    theirs = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
    theirs.generation_config.eos_token_id = None
    ids = np.tile(ours.chat_ids(PROMPT), (batch, 1))
    inputs = {"inputs": torch.tensor(ids), "attention_mask": torch.ones(ids.shape)}
    forms = {
        "jnd": lambda: np.asarray(models.generate(ours, ids, tokens, stop_tokens=())),
        "transformers": lambda: theirs.generate(**inputs, max_new_tokens=tokens).numpy(),
    }
    first, got = timed(forms["jnd"])
    want = forms["transformers"]()
    # In bfloat16 the two round differently, and part at the first near tie.
    assert got.shape == want.shape and (dtype != "float32" or (got == want).all())
    reads, read_bytes = readers()
    times = interleaved(forms | reads, rounds)
    bandwidth = read_bytes / min(np.median(times[form]) for form in reads)
    seconds = np.median(times["jnd"])
    used = sum(x.nbytes for x in jax.tree.leaves(ours)) * tokens / seconds
    return [
        f"{dtype}, batch {batch}",
        f"{batch * tokens / seconds:.0f}",
        f"{batch * tokens / np.median(times['transformers']):.0f}",
        ratio(times["transformers"], times["jnd"]),
        f"{used / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s",
        f"{first - seconds:.0f} s",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print("| Weights | jnd's tokens/s | transformers' | Ratio | Bandwidth used | Compiling |")
    print("|---|--:|--:|--:|--:|--:|")
    for dtype in ("float32", "bfloat16"):
        cells = row(args.model, dtype, args.batch, args.tokens, args.rounds)
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
