"""Small networks of twelve families, each written once for torch and jnd alike."""

import math
from collections.abc import Callable
from typing import NamedTuple


class Steps:
    """The layers that the networks are made of, over either library's `nn.functional`.

    `weight(mean, std, *shape)` gives the next weight, so a network needs no constructor.
    """

    def __init__(self, F, concat, lstm, weight, training):
        self.F, self.concat, self._lstm, self._weight, self._training = (
            F,
            concat,
            lstm,
            weight,
            training,
        )

    def _filters(self, *shape):
        return self._weight(0, math.prod(shape[1:]) ** -0.5, *shape)

    def _bias(self, width):
        return self._weight(0, 0.1, width)

    def _affine(self, width):
        return self._weight(1, 0.1, width), self._bias(width)

    def linear(self, x, width):
        return self.F.linear(x, self._filters(width, x.shape[-1]), self._bias(width))

    def conv(self, x, width, size, stride=1, groups=1, dilation=1, bias=False):
        dims, padding = x.ndim - 2, dilation * ((size - 1) // 2) if size % 2 else 0
        weight = self._filters(width, x.shape[1] // groups, *[size] * dims)
        bias = self._bias(width) if bias else None
        return getattr(self.F, f"conv{dims}d")(x, weight, bias, stride, padding, dilation, groups)

    def up(self, x, width, size):
        """A transposed convolution that doubles the size."""
        weight = self._filters(x.shape[1], width, size, size)
        return self.F.conv_transpose2d(x, weight, self._bias(width), 2, size // 2 - 1)

    def batch_norm(self, x):
        affine = self._affine(x.shape[1])
        if not self._training:
            return self.F.batch_norm(x, *self._affine(x.shape[1])[::-1], *affine)
        y = self.F.batch_norm(x, None, None, *affine, training=True)
        return y[0] if isinstance(y, tuple) else y

    def group_norm(self, x):
        return self.F.group_norm(x, 8, *self._affine(x.shape[1]))

    def instance_norm(self, x):
        return self.F.instance_norm(x, None, None, *self._affine(x.shape[1]))

    def layer_norm(self, x):
        return self.F.layer_norm(x, [int(x.shape[-1])], *self._affine(x.shape[-1]))

    def lstm(self, x, width):
        matrices = [self._filters(4 * width, n) for n in (x.shape[-1], width)]
        return self._lstm(x, [*matrices, self._bias(4 * width), self._bias(4 * width)])

    def attention(self, x, heads, causal):
        batch, length, width = x.shape
        qkv = self.linear(x, 3 * width).reshape(batch, length, 3, heads, -1).permute(2, 0, 3, 1, 4)
        y = self.F.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], is_causal=causal)
        return self.linear(y.permute(0, 2, 1, 3).reshape(batch, length, width), width)

    def feed_forward(self, x):
        hidden = self.linear(self.layer_norm(x), 4 * x.shape[-1])
        return self.linear(self.F.gelu(hidden), x.shape[-1])

    def transformer(self, x, depth, heads, causal):
        for _ in range(depth):
            x = x + self.attention(self.layer_norm(x), heads, causal)
            x = x + self.feed_forward(x)
        return self.layer_norm(x)


def mlp(n, x):
    for _ in range(4):
        x = n.F.relu(n.linear(x, 1024))
    return n.linear(x, 10)


def dilated(n, x):
    for dilation in (1, 2, 4, 8, 16, 32):
        x = x + n.conv(n.F.relu(n.conv(x, 64, 3, dilation=dilation, bias=True)), 64, 1, bias=True)
    return x


def gpt(n, x):
    return n.linear(n.transformer(x, 4, 4, causal=True), 1000)


def vit(n, x):
    x = n.conv(x, 192, 16, 16, bias=True).flatten(2).permute(0, 2, 1)
    return n.linear(n.transformer(x, 4, 3, causal=False).mean(1), 100)


def convnext(n, x):
    x = n.conv(x, 96, 4, 4, bias=True)
    for width in (96, 96, 192, 192):
        x = x if x.shape[1] == width else n.conv(x, width, 2, 2, bias=True)
        y = n.conv(x, width, 7, groups=width, bias=True).permute(0, 2, 3, 1)
        x = x + n.feed_forward(y).permute(0, 3, 1, 2)
    return x.mean((2, 3))


def long_attention(n, x):
    return x + n.attention(n.layer_norm(x), 4, causal=True)


def volumes(n, x):
    for width in (16, 32, 64):
        for _ in range(2):
            x = n.F.leaky_relu(n.instance_norm(n.conv(x, width, 3)))
        x = n.F.max_pool3d(x, 2)
    return x


def efficientnet(n, x):
    silu = n.F.silu
    x = silu(n.batch_norm(n.conv(x, 24, 3, 2)))
    for width, size, stride in [(24, 3, 1), (40, 5, 2), (40, 5, 1), (80, 3, 2), (80, 3, 1)]:
        hidden = 6 * x.shape[1]
        y = silu(n.batch_norm(n.conv(x, hidden, 1)))
        y = silu(n.batch_norm(n.conv(y, hidden, size, stride, hidden)))
        squeezed = silu(n.conv(n.F.adaptive_avg_pool2d(y, 1), hidden // 24, 1, bias=True))
        y = n.batch_norm(n.conv(y * n.conv(squeezed, hidden, 1, bias=True).sigmoid(), width, 1))
        x = x + y if stride == 1 else y
    return x.mean((2, 3))


def unet(n, x):
    def block(x, width):
        for _ in range(2):
            x = n.F.silu(n.group_norm(n.conv(x, width, 3, bias=True)))
        return x

    top = block(x, 32)
    middle = block(n.F.avg_pool2d(top, 2), 64)
    x = block(n.conv(middle, 64, 3, 2, bias=True), 128)
    x = block(n.concat([n.up(x, 64, 2), middle], 1), 64)
    x = block(n.concat([n.F.interpolate(x, scale_factor=2.0, mode="bilinear"), top], 1), 32)
    return n.conv(x, 3, 1, bias=True)


def lstm(n, x):
    return n.linear(n.lstm(n.lstm(x, 256), 256), 64)


def generator(n, x):
    x = n.linear(x, 256 * 4 * 4).reshape(-1, 256, 4, 4)
    for width in (128, 64, 32):
        x = n.F.relu(n.batch_norm(n.up(x, width, 4)))
    return n.up(x, 3, 4).tanh()


def resnext(n, x):
    relu = n.F.relu
    x = relu(n.batch_norm(n.conv(x, 128, 3, 2)))
    for width, stride in [(128, 1), (256, 2), (256, 1)]:
        y = relu(n.batch_norm(n.conv(x, width, 1)))
        y = relu(n.batch_norm(n.conv(y, width, 3, stride, groups=32)))
        y = n.batch_norm(n.conv(y, width, 1))
        x = relu(y + (x if stride == 1 else n.conv(x, width, 1, stride)))
    return x.mean((2, 3))


class Family(NamedTuple):
    title: str
    network: Callable
    shape: tuple[int, ...]


FAMILIES = {
    family.network.__name__: family
    for family in [
        Family("MLP", mlp, (256, 784)),
        Family("Dilated conv1d", dilated, (4, 64, 2048)),
        Family("GPT, length 256", gpt, (4, 256, 256)),
        Family("ViT", vit, (4, 3, 224, 224)),
        Family("ConvNeXt blocks", convnext, (4, 3, 112, 112)),
        Family("Causal attention, length 4096", long_attention, (1, 4096, 256)),
        Family("conv3d, instance norm, max pool", volumes, (2, 1, 32, 32, 32)),
        Family("EfficientNet blocks", efficientnet, (8, 3, 96, 96)),
        Family("U-Net", unet, (2, 3, 64, 64)),
        Family("LSTM", lstm, (128, 32, 128)),
        Family("Transposed-conv generator", generator, (32, 100)),
        Family("ResNeXt blocks", resnext, (8, 3, 56, 56)),
    ]
}
