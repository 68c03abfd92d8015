"""The Vision Transformer."""

from typing import Literal

import jax

from jnd import nn, random
from jnd._core.array import Like, NDArray, Rank2, Rank3, raw
from jnd._core.errors import check_rank
from jnd._ops.structure import concat
from jnd.models._classifier import Classifier
from jnd.models._preprocessing import Preprocessing
from jnd.nn import functional as F


class Block(nn.Layer):
    """Self-attention and a two-layer perceptron, each after a norm and beside a shortcut."""

    def __init__(self, width: int, heads: int, hidden: int, eps: float, *, key: jax.Array) -> None:
        keys = random.split(key, 6)
        self.heads = heads
        self.norm1 = nn.LayerNorm(width, eps)
        self.query, self.key, self.value, self.proj = (
            nn.Linear(width, width, key=key) for key in keys[:4]
        )
        self.norm2 = nn.LayerNorm(width, eps)
        self.fc1 = nn.Linear(width, hidden, key=keys[4])
        self.fc2 = nn.Linear(hidden, width, key=keys[5])

    def __call__(self, x: Rank3) -> NDArray:
        y = self.norm1(x)
        split = (*x.shape[:2], self.heads, x.shape[2] // self.heads)
        q, k, v = (
            f(y).reshape(split).permute(0, 2, 1, 3) for f in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(q, k, v)
        x += self.proj(attended.permute(0, 2, 1, 3).reshape(x.shape))
        return x + self.fc2(F.gelu(self.fc1(self.norm2(x))))


class ViT(Classifier):
    """A transformer over the patches of square RGB images. The defaults are those of ViT-B/16.

    Args:
        image_size: The side of the images.
        patch_size: The side of a patch.
        width: The size of each token.
        depth: The number of blocks.
        heads: The number of attention heads.
        hidden: The width inside each block's perceptron.
        num_classes: The number of logits.
        eps: What the layer norms add to the variance.
        key: Draws the weights.
    """

    def __init__(
        self,
        image_size: int = 224,
        patch_size: int = 16,
        width: int = 768,
        depth: int = 12,
        heads: int = 12,
        hidden: int = 3072,
        num_classes: int = 1000,
        eps: float = 1e-12,
        *,
        key: jax.Array,
    ) -> None:
        size = (image_size, image_size)
        super().__init__(Preprocessing(size, size, mean=(0.5,) * 3, std=(0.5,) * 3))
        if width % heads:
            raise ValueError(f"heads={heads} must divide width={width}")
        keys = random.split(key, depth + 4)
        self.image_size = image_size
        self.cls_token = 0.02 * random.normal(keys[0], (1, 1, width))
        tokens = (image_size // patch_size) ** 2 + 1
        self.positions = 0.02 * random.normal(keys[1], (1, tokens, width))
        self.patches = nn.Conv2d(3, width, patch_size, patch_size, key=keys[2])
        self.blocks = nn.Sequential([Block(width, heads, hidden, eps, key=k) for k in keys[4:]])
        self.norm = nn.LayerNorm(width, eps)
        self.fc = nn.Linear(width, num_classes, key=keys[3])

    def features(self, x: Like[Literal[4]], ctx: nn.Context | None = None) -> Rank2:
        """The vector for each image that `fc` turns into logits."""
        shape = raw(x).shape
        check_rank("input", shape, (4,))
        tokens = self.patches(x).flatten(2).permute(0, 2, 1)
        if shape[2:] != (self.image_size,) * 2:
            raise ValueError(
                f"expected images of {self.image_size}×{self.image_size}, got shape {shape}. "
                "Resize them with jnd.image.resize, or read them with model.preprocess"
            )
        first = self.cls_token.astype(tokens.dtype).expand(shape[0], -1, -1)
        tokens = concat([first, tokens], axis=1) + self.positions.astype(tokens.dtype)
        return self.norm(self.blocks(tokens, ctx)[:, 0])

    def __call__(self, x: Like[Literal[4]], ctx: nn.Context | None = None) -> Rank2:
        return self.fc(self.features(x, ctx))
