"""Mixtral and Qwen3-MoE: a Llama whose perceptrons are mixtures of experts."""

import dataclasses
import re
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jnd import nn
from jnd._core.array import NDArray, Rank3, raw, wrap
from jnd.models._families import llama
from jnd.models._hub.config import ACTIVATIONS
from jnd.models._model import State, register
from jnd.nn._base.context import key_if_training
from jnd.nn._layers.experts import imbalance

_QWEN = {"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "rms_norm_eps": 1e-6}
_QWEN |= {"num_hidden_layers": 24, "num_key_value_heads": 4, "max_position_embeddings": 32768}
_QWEN |= {"rope_theta": 10000.0, "sliding_window": 4096, "norm_topk_prob": False}
_QWEN |= {"num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
# The settings that only the other family has, with the values that stand for their absence.
_ABSENT: dict[str, dict[str, Any]] = {
    "mixtral": {"moe_intermediate_size": None, "norm_topk_prob": True}
    | {"decoder_sparse_step": 1, "mlp_only_layers": None},
    "qwen3_moe": {"router_jitter_noise": 0.0},
}
# What files call an expert's gate, its other input and its output.
_MATRICES = {"mixtral": ("w1", "w3", "w2"), "qwen3_moe": ("gate_proj", "up_proj", "down_proj")}


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixtralConfig(llama.LlamaConfig):
    """The settings of a `Mixtral`: those of `LlamaConfig`, and these. The defaults are 8x7B's.

    Args:
        num_local_experts: The number of experts in a block.
        num_experts_per_tok: How many of them each token goes through.
        moe_intermediate_size: For Qwen, the width inside an expert: `intermediate_size` by default.
        norm_topk_prob: For Qwen, whether the chosen experts' weights are scaled to add up to 1.
        decoder_sparse_step: For Qwen, only every so many blocks has experts.
        mlp_only_layers: For Qwen, further blocks that have a plain perceptron.
        router_jitter_noise: For Mixtral, how far training scales the experts' input from 1.
        output_router_logits: Whether training adds the balancing loss, as in transformers.
        router_aux_loss_coef: The weight of that loss.
        model_type: "mixtral" or "qwen3_moe".

    >>> jnd.models.MixtralConfig(num_local_experts=4).num_experts_per_tok
    2
    """

    intermediate_size: int = 14336
    num_key_value_heads: int | None = 8
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5
    rope_theta: float = 1e6
    num_local_experts: int = 8
    num_experts_per_tok: int = 2
    moe_intermediate_size: int | None = None
    norm_topk_prob: bool = True
    decoder_sparse_step: int = 1
    mlp_only_layers: tuple[int, ...] | None = None
    router_jitter_noise: float = 0.0
    output_router_logits: bool = False
    router_aux_loss_coef: float = 0.001
    model_type: Literal["mixtral", "qwen3_moe"] = "mixtral"  # type: ignore[assignment]

    _families: ClassVar = {"mixtral": "Mixtral", "qwen3_moe": "Qwen3Moe"}

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in _ABSENT[self.model_type].items():
            if getattr(self, name) != value:
                raise ValueError(f"{name} is not a setting of model_type={self.model_type!r}")

    @classmethod
    def _translated(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if "num_experts" in fields:
            fields["num_local_experts"] = fields.pop("num_experts")
        if fields["model_type"] == "qwen3_moe":
            fields = _QWEN | fields
            if not fields.pop("use_sliding_window", False):
                fields["sliding_window"] = None
        return super()._translated(fields)

    def _to_json(self) -> dict[str, Any]:
        fields = super()._to_json()
        if self.model_type == "qwen3_moe":
            fields["num_experts"] = fields.pop("num_local_experts")
            fields["moe_intermediate_size"] = self.moe_intermediate_size or self.intermediate_size
        return {k: v for k, v in fields.items() if k not in _ABSENT[self.model_type]}


class Block(llama.Block):
    """A block with experts. In training, it gives their usage in the place of a cache."""

    mlp: nn.MixtureOfExperts

    def __init__(self, config: MixtralConfig, window: int | None, key: jax.Array) -> None:
        experts = nn.MixtureOfExperts(
            config.hidden_size,
            config.moe_intermediate_size or config.intermediate_size,
            config.num_local_experts,
            config.num_experts_per_tok,
            ACTIVATIONS[config.hidden_act],
            normalize=config.norm_topk_prob,
            balance=0,
            key=key,
        )
        super().__init__(config, window, experts, key)
        self.jitter, self.is_balanced = config.router_jitter_noise, config.output_router_logits

    def __call__(
        self, x: NDArray, mask: Any, positions: Any, cache: Any, ctx: nn.Context | None = None
    ) -> tuple[NDArray, Any]:
        y, cache = self.self_attn(self.input_layernorm(x), mask, positions, cache, ctx)
        x += y
        y = self.post_attention_layernorm(x)
        if (key := key_if_training(ctx, needed=self.jitter > 0)) is not None:
            y *= jax.random.uniform(key, y.shape, y.dtype, 1 - self.jitter, 1 + self.jitter)
        if self.is_balanced and ctx is not None and ctx.training:
            is_square = mask is not None and raw(mask).ndim == 4
            real = jnp.diagonal(raw(mask)[:, 0], axis1=1, axis2=2) if is_square else mask
            cache = self.mlp._usage(self.mlp._chances(y, ctx), real, raw(y))
        return x + self.mlp(y, ctx=ctx), cache


@register(MixtralConfig)
class Mixtral(llama.Llama):
    """A Mixtral or a Qwen3-MoE, with transformers' keys. It is a `LanguageModel`.

    Args:
        config: A `MixtralConfig`.
        key: Draws the weights.
        dtype: The dtype of the weights.

    >>> config = jnd.models.MixtralConfig(
    ...     vocab_size=50, hidden_size=16, intermediate_size=8, num_hidden_layers=1,
    ...     num_attention_heads=2, num_key_value_heads=2, num_local_experts=4,
    ... )
    >>> jnd.models.Mixtral(config, key=jax.random.key(0))(jnd.array([[3, 1, 4]])).shape
    (1, 3, 50)
    """

    config: MixtralConfig

    def _block(self, index: int, window: int | None, key: jax.Array) -> nn.Layer:
        config = self.config
        is_dense = index in (config.mlp_only_layers or ()) or not config.num_local_experts
        if is_dense or (index + 1) % config.decoder_sparse_step:
            return super()._block(index, window, key)
        return Block(config, window, key)

    def _run(
        self, x: NDArray, mask: Any, positions: Any, cache: Any, ctx: nn.Context | None
    ) -> tuple[Rank3, Any]:
        hidden, left = super()._run(x, mask, positions, cache, ctx)
        if ctx is not None and (usages := [each for each in left if each is not None]):
            # transformers takes the usage over all blocks together.
            loss = imbalance(jnp.stack(usages).mean(0))
            ctx.add_loss("balance", self.config.router_aux_loss_coef * loss)
        return hidden, left

    def _from_file(self, state: State) -> State:
        state = {name.replace("block_sparse_moe", "mlp"): x for name, x in state.items()}
        names, experts = _MATRICES[self.config.model_type], range(self.config.num_local_experts)
        for layer in {m[1] for name in state if (m := re.match(r"(.*\.experts)\.\d", name))}:
            keys = [[f"{layer}.{i}.{name}.weight" for i in experts] for name in names]
            if all(key in state for each in keys for key in each):  # Else the loader names them.
                gate, up, down = (np.stack([state.pop(key) for key in each]) for each in keys)
                state[f"{layer}.gate_up_proj"] = wrap(jnp.asarray(np.concatenate([gate, up], 1)))
                state[f"{layer}.down_proj"] = wrap(jnp.asarray(down))
        return state

    def _to_file(self, state: State) -> State:
        (gate, up, down), split = _MATRICES[self.config.model_type], {}
        for name, x in state.items():
            if self.config.model_type == "mixtral":
                name = name.replace(".mlp.", ".block_sparse_moe.")
            layer, _, last = name.rpartition(".")
            if not layer.endswith(".experts"):
                split[name] = x
                continue
            parts = [down] if last == "down_proj" else [gate, up]
            for part, stack in zip(parts, np.split(np.asarray(x), len(parts), 1), strict=True):
                split |= {f"{layer}.{i}.{part}.weight": each for i, each in enumerate(stack)}
        return split
