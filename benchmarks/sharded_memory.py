"""The memory that a transformer's training step needs on each of 8 simulated devices.

Nothing is run: the figures are the compiler's, for the step's arguments, results and temporaries.
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import jnd.nn.functional as F
from jnd import models, nn, training

VOCABULARY = 2048


def llama(blocks: int, width: int) -> nn.Layer:
    config = models.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=blocks,
        num_attention_heads=8,
        num_key_value_heads=4,
    )
    return models.Llama(config, key=jax.random.key(0))


def stack(container: Callable[..., nn.Layer]) -> Callable[[int, int], nn.Layer]:
    def build(blocks: int, width: int) -> nn.Layer:
        key = jax.random.key(0)
        layers = [
            nn.TransformerEncoderLayer(width, 8, 4 * width, 0.0, batch_first=True, key=key)
            for _ in range(blocks)
        ]
        table, head = (
            nn.Embedding(VOCABULARY, width, key=key),
            nn.Linear(width, VOCABULARY, key=key),
        )
        return nn.Sequential(table, container(layers), head)

    return build


MODELS = {"list": stack(nn.Sequential), "scan": stack(nn.Scan), "llama": llama}


def token_loss(logits: Any, labels: Any) -> Any:
    return F.cross_entropy(logits.permute(0, 2, 1), labels)


def step_bytes(build: Callable[[], nn.Layer], batch: Any, **options: Any) -> int:
    """What one device needs for a step of AdamW, with these options of `make_step`."""
    key = jax.random.key(0)
    state = jax.eval_shape(lambda: training.TrainState.create(build, optax.adamw(1e-3), key=key))
    used = training.make_step(**options).lower(state, batch).compile().memory_analysis()
    kept = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
    return int(kept + used.temp_size_in_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--blocks", type=int, default=24)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--tokens", type=int, default=128, help="in each of 8 sequences")
    args = parser.parse_args()

    jax.config.update("jax_num_cpu_devices", 8)
    mesh = jax.make_mesh((8,), ("batch",), devices=jax.devices("cpu"))
    ids = np.zeros((8, args.tokens), np.int32)
    print("| Model | Weights, MiB | Data parallel, MiB | Fully sharded, MiB | Ratio |")
    print("|---|--:|--:|--:|--:|")
    for name in args.models:

        def build(name: str = name) -> nn.Layer:
            return MODELS[name](args.blocks, args.width)

        weights = sum(4 * x.size for x in jax.tree.leaves(jax.eval_shape(build)))
        whole, split = (
            step_bytes(build, (ids, ids), loss=token_loss, mesh=mesh, fsdp=fsdp)
            for fsdp in (False, True)
        )
        sizes = " | ".join(f"{n / 2**20:,.0f}" for n in (weights, whole, split))
        print(f"| {name} | {sizes} | {split / whole:.2f} |", flush=True)


if __name__ == "__main__":
    main()
