"""GPT-2."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import jax

from jnd import nn
from jnd._core.array import ArrayLike, NDArray, Rank3, raw
from jnd.models._hub.config import ACTIVATIONS, Activation, Config
from jnd.models._language_model import LanguageModel
from jnd.models._model import Parts, State, register
from jnd.nn._layers.self_attention import attend, head_width, split_heads

# transformers keeps these matrices as `(in, out)`.
_TRANSPOSED = re.compile(r".*\.c_(attn|proj|fc)\.weight")


@dataclasses.dataclass(frozen=True, kw_only=True)
class GPT2Config(Config):
    """The settings of a `GPT2`, under transformers' names. The defaults are GPT-2 small's.

    Args:
        vocab_size: The number of tokens.
        n_positions: The most tokens in a sequence.
        n_embd: The width of each token.
        n_layer: The number of blocks.
        n_head: The number of attention heads.
        n_inner: The width inside each block's perceptron: `4 * n_embd` by default.
        activation_function: The activation in the MLPs.
        resid_pdrop: The rate of dropout on what each block adds.
        embd_pdrop: That on the embeddings.
        attn_pdrop: That on the attention weights.
        layer_norm_epsilon: What the norms add to the variance.
        initializer_range: The standard deviation of fresh weights.
        scale_attn_weights: Whether scores are divided by the root of a head's width.
        scale_attn_by_inverse_layer_idx: Whether they are also divided by the block's number.
        tie_word_embeddings: Whether the head's weight is the embedding table.
        pad_token_id: A token that a "sequence" head passes over at the end of a text.
        num_labels: The number of outputs of a "sequence" head.
        head: "lm", "sequence" or "none"; see `LanguageModel`.
        model_type: The family's name in transformers.

    >>> jnd.models.GPT2Config(n_layer=6).n_embd
    768
    """

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    activation_function: Activation = "gelu_new"
    resid_pdrop: float = 0.1
    embd_pdrop: float = 0.1
    attn_pdrop: float = 0.1
    layer_norm_epsilon: float = 1e-5
    initializer_range: float = 0.02
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True
    pad_token_id: int | None = None
    num_labels: int = 2
    head: Literal["lm", "sequence", "none"] = "lm"
    model_type: Literal["gpt2"] = "gpt2"

    _heads: ClassVar = {
        "lm": "LMHeadModel",
        "sequence": "ForSequenceClassification",
        "none": "Model",
    }
    _families: ClassVar = {"gpt2": "GPT2"}
    _only: ClassVar = {"is_causal": True}

    @property
    def hidden_size(self) -> int:
        """`n_embd`, under the name that other families use."""
        return self.n_embd


class Block(nn.Layer):
    """Causal attention and a two-layer perceptron, each after a norm and beside a shortcut."""

    def __init__(self, config: GPT2Config, index: int, key: jax.Array) -> None:
        width, inner = config.n_embd, config.n_inner or 4 * config.n_embd
        self.head_dim = head_width(width, config.n_head)
        self.scale = self.head_dim**-0.5 if config.scale_attn_weights else 1.0
        self.scale /= index + 1 if config.scale_attn_by_inverse_layer_idx else 1
        self.attn_pdrop = config.attn_pdrop
        self.ln_1 = nn.LayerNorm(width, config.layer_norm_epsilon)
        self.attn = Parts(
            c_attn=nn.Linear(width, 3 * width, key=key), c_proj=nn.Linear(width, width, key=key)
        )
        self.ln_2 = nn.LayerNorm(width, config.layer_norm_epsilon)
        self.mlp = nn.Sequential(
            {
                "c_fc": nn.Linear(width, inner, key=key),
                "act": ACTIVATIONS[config.activation_function],
                "c_proj": nn.Linear(inner, width, key=key),
            }
        )
        self.dropout = nn.Dropout(config.resid_pdrop)

    def __call__(
        self, x: NDArray, mask: Any, positions: Any, cache: Any, ctx: nn.Context | None = None
    ) -> tuple[NDArray, Any]:
        packed, width = self.attn.c_attn(self.ln_1(x), ctx), x.shape[2]
        q, k, v = (
            split_heads(packed[..., i * width : (i + 1) * width], self.head_dim) for i in range(3)
        )
        y, cache = attend(
            q, k, v, mask, positions, cache, True, None, self.scale, self.attn_pdrop, ctx=ctx
        )
        x += self.dropout(self.attn.c_proj(y, ctx), ctx)
        return x + self.dropout(self.mlp(self.ln_2(x), ctx), ctx), cache


@register(GPT2Config)
class GPT2(LanguageModel):
    """GPT-2: a causal transformer with learned positions. See `LanguageModel` for its methods.

    It has transformers' keys. Its `c_attn`, `c_proj` and `c_fc` are `nn.Linear` layers, so their
    weights are the transposes of those in a file; `pretrained` and `save_pretrained` see to that.

    Args:
        config: A `GPT2Config`.
        key: Draws the weights.
        dtype: The dtype of the weights.

    >>> config = jnd.models.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
    >>> jnd.models.GPT2(config, key=jax.random.key(0))(jnd.array([[3, 1, 4]])).shape
    (1, 3, 50)
    """

    _prefix = "transformer"
    _unused = r".*\.attn\.(masked_)?bias"

    config: GPT2Config

    @property
    def max_length(self) -> int:
        """The most tokens in a sequence."""
        return self.config.n_positions

    def _body_parts(self, key: jax.Array) -> dict[str, Any]:
        config = self.config
        return {
            "wte": nn.Embedding(config.vocab_size, config.n_embd, key=key),
            "wpe": nn.Embedding(config.n_positions, config.n_embd, key=key),
            "drop": nn.Dropout(config.embd_pdrop),
            "h": [Block(config, i, key) for i in range(config.n_layer)],
            "ln_f": nn.LayerNorm(config.n_embd, config.layer_norm_epsilon),
        }

    def _table(self) -> Any:
        return self._body.wte

    def _placed(self, x: NDArray, positions: ArrayLike, ctx: nn.Context | None) -> Any:
        at = raw(positions)
        return self._body.drop(x + self._body.wpe(at[None] if at.ndim == 1 else at), ctx)

    def _blocks(self) -> Sequence[Any]:
        return list(self._body.h)

    def _last_norm(self, x: NDArray) -> Rank3:
        y: Rank3 = self._body.ln_f(x)
        return y

    def _cache_heads(self) -> tuple[int, int]:
        return self.config.n_head, self.config.n_embd // self.config.n_head

    def _first_value(self, name: str, shape: tuple[int, ...], key: jax.Array) -> jax.Array:
        # Each block adds twice to the stream, whose variance should not grow with the depth.
        shrink: float = (2 * self.config.n_layer) ** -0.5 if name.endswith("c_proj.weight") else 1
        return shrink * super()._first_value(name, shape, key)

    def _ties(self) -> list[tuple[str, str]]:
        tied = self.config.tie_word_embeddings and self.config.head == "lm"
        return [("transformer.wte.weight", "lm_head.weight")] if tied else []

    def _from_file(self, state: State) -> State:
        return {name: x.T if _TRANSPOSED.fullmatch(name) else x for name, x in state.items()}

    _to_file = _from_file
