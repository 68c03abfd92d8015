"""Every built-in layer, written as ONNX and run by ONNX Runtime, against torch."""

import jax
import numpy as np
import pytest

from tests.export.runtime import Written, assert_all_close
from tests.nn.layers.test_torch_layers import WEIGHTED, WEIGHTLESS
from tests.support.layers import twins
from tests.support.reference import randn, torch


def torchs(layer, *inputs, **named):
    inputs, named = jax.tree.map(
        lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else x, (inputs, named)
    )
    return layer.eval()(*inputs, **named)


@pytest.mark.parametrize(("name", "args", "kwargs", "inputs", "call"), [*WEIGHTLESS, *WEIGHTED])
def test_layer(name, args, kwargs, inputs, call):
    ours, theirs = twins(name, *args, **kwargs)
    arrays, tree = jax.tree.flatten(inputs)
    at = [i for i, x in enumerate(arrays) if isinstance(x, np.ndarray)]

    def f(*given):
        given = dict(zip(at, given, strict=True))
        return ours(*tree.unflatten(given.get(i, x) for i, x in enumerate(arrays)), **call)

    given = [arrays[i] for i in at]
    assert_all_close(Written(f, *given, shapes="...")(*given), torchs(theirs, *inputs, **call))


IMAGES, STEPS = "batch, 4, height, width", "length, batch, 4"


@pytest.mark.parametrize(
    ("op", "name", "args", "shapes"),
    [
        ("Conv", "Conv2d", (4, 6, 3, 2, 1, 1, 2), IMAGES),
        ("ConvTranspose", "ConvTranspose2d", (4, 6, 3, 2, 1, 1, 2), IMAGES),
        ("BatchNormalization", "BatchNorm2d", (4,), IMAGES),
        ("GroupNormalization", "GroupNorm", (2, 4), IMAGES),
        ("InstanceNormalization", "InstanceNorm2d", (4,), IMAGES),
        ("MaxPool", "MaxPool2d", (3, 2, 1), IMAGES),
        ("AveragePool", "AvgPool2d", (2,), IMAGES),
        ("AveragePool", "AvgPool2d", (3, 2, 1, False, False), IMAGES),
        ("Gather", "Upsample", (None, 2), IMAGES),
        ("Gather", "Upsample", (None, 3, "bilinear", True), IMAGES),
        ("LayerNormalization", "LayerNorm", (4,), STEPS),
        ("RMSNormalization", "RMSNorm", (4,), STEPS),
        ("Attention", "TransformerEncoderLayer", (4, 2, 8), STEPS),
        ("LSTM", "LSTM", (4, 3, 2, True, False, 0.0, True), STEPS),
        ("GRU", "GRU", (4, 3, 2, True, False, 0.0, True), STEPS),
        ("RNN", "RNN", (4, 3, 1, "relu"), STEPS),
        ("Softmax", "Softmax", (1,), STEPS),
    ],
)
def test_it_is_onnxs_own_op_at_any_size(op, name, args, shapes):
    ours, theirs = twins(name, *args)
    example, *others = (
        randn(*shape)
        for shape in ([(1, 4, 8, 8), (3, 4, 9, 12)] if shapes is IMAGES else [(2, 1, 4), (7, 3, 4)])
    )
    limits = ["height >= 4", "width >= 4"] if shapes is IMAGES else []
    written = Written(ours, example, shapes=shapes, constraints=limits)
    assert op in written.ops and "Loop" not in written.ops
    for x in [example, *others]:
        assert_all_close(written(x), torchs(theirs, x))


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_sequences_of_several_lengths(name):
    ours, theirs = twins(name, 4, 3, bidirectional=True)
    x, lengths = randn(6, 3, 4), np.array([6, 1, 4])
    written = Written(ours, x[:2, :1], lengths=lengths[:1], shapes=(STEPS, "batch"))
    rnn = torch.nn.utils.rnn
    y, last = theirs(rnn.pack_padded_sequence(torch.tensor(x), lengths, enforce_sorted=False))
    assert_all_close(written(x, lengths=lengths), (rnn.pad_packed_sequence(y)[0], last))
