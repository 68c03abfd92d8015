"""Every built-in layer against torch's of the same name."""

import functools
import inspect

import jax
import numpy as np
import pytest

import jnd
from jnd import nn
from tests.support.layers import same_layer, twins
from tests.support.reference import assert_close, randn, torch

X1, X2, X3 = randn(2, 4, 9), randn(2, 4, 7, 8), randn(2, 4, 5, 6, 4)
SPATIAL = {1: X1, 2: X2, 3: X3}
ROWS, OTHER, THIRD = (randn(5, 4, seed=seed) for seed in range(3))
LABELS = np.array([0, 3, 1, 1, 2])
SIGNS = np.float32([1, -1, -1, 1, -1])
CLASS_WEIGHTS = np.float32([1, 2, 0.5, 3])
PROBABILITIES = 1 / (1 + np.exp(ROWS))
STEPS = randn(5, 3, 4)
HIDDEN = np.triu(np.ones((5, 5), bool), 1)
PADDED = np.arange(5) >= np.array([[5], [3], [4]])
SAMPLES = np.random.default_rng(0).random((2, 4, 3), np.float32)


def case(name, *args, on, call=None, **kwargs):
    inputs = on if isinstance(on, tuple) else (on,)
    return pytest.param(name, args, kwargs, inputs, call or {}, id=name)


PLAIN = "ReLU ReLU6 SELU SiLU Mish Sigmoid LogSigmoid Tanh Tanhshrink Softsign Hardswish"
WEIGHTLESS = [
    *(case(name, on=3 * X2) for name in [*PLAIN.split(), "Hardsigmoid", "Softmax2d", "Identity"]),
    *(case(name, 0.3, on=X1) for name in ["LeakyReLU", "ELU", "CELU", "Hardshrink", "Softshrink"]),
    *(case(name, 1, on=X1) for name in ["GLU", "Softmax", "Softmin", "LogSoftmax"]),
    *(case(name, 0.2, 0.7, on=X1) for name in ["Softplus", "Hardtanh", "Threshold"]),
    case("GELU", "tanh", on=X1),
    *(
        layer
        for n, x in SPATIAL.items()
        for layer in [
            case(f"MaxPool{n}d", 3, 2, 1, 1, True, True, on=x),
            case(f"AvgPool{n}d", 3, 2, 1, True, False, on=x),
            case(f"LPPool{n}d", 2, 2, 1, on=x),
            case(f"AdaptiveAvgPool{n}d", 3, on=x),
            case(f"AdaptiveMaxPool{n}d", 3, True, on=x),
            case(f"MaxUnpool{n}d", 2, on=(randn(1, 2, *[1] * n), np.ones((1, 2, *[1] * n), int))),
            case(f"ZeroPad{n}d", 1, on=x),
            case(f"ConstantPad{n}d", (1, 2) * n, 0.5, on=x),
            case(f"ReflectionPad{n}d", 2, on=x),
            case(f"ReplicationPad{n}d", (0, 3) * n, on=x),
            case(f"CircularPad{n}d", 2, on=x),
        ]
    ),
    case("Flatten", on=X2),
    case("Unflatten", 1, (2, -1), on=X2),
    case("Upsample", None, 1.5, "bilinear", True, on=X2),
    case("PixelShuffle", 2, on=X2),
    case("PixelUnshuffle", 2, on=randn(1, 2, 4, 6)),
    case("ChannelShuffle", 2, on=X2),
    case("Unfold", (2, 3), 2, 1, 2, on=X2),
    case("Fold", (4, 5), 2, on=randn(1, 8, 12)),
    case("LocalResponseNorm", 2, 0.5, on=X2),
    case("CosineSimilarity", on=(ROWS, OTHER)),
    case("PairwiseDistance", 3, on=(ROWS, OTHER)),
    *(
        case(name, reduction="sum", on=(ROWS, PROBABILITIES))
        for name in ["L1Loss", "MSELoss", "KLDivLoss", "PoissonNLLLoss", "SoftMarginLoss"]
    ),
    case("SmoothL1Loss", beta=0.5, on=(ROWS, OTHER)),
    case("HuberLoss", "none", 0.5, on=(ROWS, OTHER)),
    case("GaussianNLLLoss", full=True, on=(ROWS, OTHER, PROBABILITIES)),
    case("NLLLoss", weight=CLASS_WEIGHTS, ignore_index=1, on=(ROWS, LABELS)),
    case("CrossEntropyLoss", weight=CLASS_WEIGHTS, label_smoothing=0.2, on=(ROWS, LABELS)),
    case("BCELoss", weight=CLASS_WEIGHTS, on=(PROBABILITIES, PROBABILITIES[::-1].copy())),
    case("BCEWithLogitsLoss", pos_weight=CLASS_WEIGHTS, on=(OTHER, PROBABILITIES)),
    case("MultiLabelSoftMarginLoss", on=(OTHER, PROBABILITIES)),
    case("MultiMarginLoss", 2, 0.5, on=(ROWS, LABELS)),
    case("MultiLabelMarginLoss", on=(ROWS[:1], np.array([[3, 0, -1, 1]]))),
    case("HingeEmbeddingLoss", 0.5, on=(ROWS[:, 0], SIGNS)),
    case("MarginRankingLoss", 0.5, on=(ROWS[:, 0], OTHER[:, 0], SIGNS)),
    case("CosineEmbeddingLoss", 0.1, on=(ROWS, OTHER, SIGNS)),
    case("TripletMarginLoss", 2.0, 1, swap=True, on=(ROWS, OTHER, THIRD)),
    case("TripletMarginWithDistanceLoss", margin=2.0, on=(ROWS, OTHER, THIRD)),
    case("CTCLoss", on=(STEPS, np.array([[1, 1], [2, 3], [3, 0]]), (5, 4, 2), (2, 2, 1))),
]
WEIGHTED = [
    case("Linear", 9, 3, on=X1),
    case("Linear", 4, 3, False, on=ROWS[0]),
    case("Bilinear", 4, 4, 3, on=(ROWS, OTHER)),
    case("PReLU", 4, on=X2),
    case("Conv1d", 4, 6, 4, padding="same", padding_mode="reflect", on=X1),
    case("Conv2d", 4, 6, 3, 2, 1, on=X2),
    case("Conv2d", 4, 6, (3, 2), (1, 2), (2, 1), 2, 2, False, "circular", on=X2),
    case("Conv2d", 4, 8, 3, padding=1, groups=4, padding_mode="replicate", on=X2[0]),
    case("Conv3d", 4, 2, 2, padding="valid", on=X3),
    case("ConvTranspose1d", 4, 6, 3, 2, 1, 1, 2, on=X1),
    case("ConvTranspose2d", 4, 2, 3, 3, on=X2, call={"output_size": (22, 26)}),
    case("ConvTranspose3d", 4, 2, 2, 2, dilation=2, on=X3),
    case("BatchNorm1d", 4, momentum=None, on=ROWS),
    case("BatchNorm1d", 4, affine=False, on=X1),
    case("BatchNorm2d", 4, 1e-3, 0.3, on=X2),
    case("BatchNorm2d", 4, track_running_stats=False, bias=False, on=X2),
    case("BatchNorm3d", 4, on=X3),
    case("InstanceNorm1d", 4, on=X1[0]),
    case("InstanceNorm2d", 4, affine=True, track_running_stats=True, on=X2),
    case("InstanceNorm3d", 4, affine=True, on=X3),
    case("GroupNorm", 2, 4, on=X2),
    case("LayerNorm", (7, 8), on=X2),
    case("RMSNorm", 9, on=X1),
    case("Embedding", 4, 3, 1, scale_grad_by_freq=True, on=np.array([[0, 3, 1], [3, 3, 2]])),
    case("EmbeddingBag", 4, 3, mode="max", on=(LABELS, np.array([0, 2, 2]))),
    case("MultiheadAttention", 4, 2, on=(STEPS,) * 3, call={"attn_mask": HIDDEN}),
    case(
        "MultiheadAttention",
        *(4, 2, 0.0, True, True, True, 3, 2, True),
        on=(randn(3, 2, 4), randn(3, 5, 3), randn(3, 5, 2)),
        call={"key_padding_mask": PADDED, "average_attn_weights": False},
    ),
    case("MultiheadAttention", 4, 1, bias=False, on=(ROWS,) * 3, call={"need_weights": False}),
    case("LSTM", 4, 6, 2, bidirectional=True, proj_size=3, on=STEPS),
    case("LSTM", 4, 6, batch_first=True, on=(STEPS, (randn(1, 5, 6), randn(1, 5, 6, seed=1)))),
    case("GRU", 4, 6, 2, False, on=(ROWS, randn(2, 6))),
    case("GRU", 4, 6, bidirectional=True, on=STEPS),
    case("RNN", 4, 6, 2, "relu", on=STEPS),
    case("RNNCell", 4, 6, False, "relu", on=(ROWS, randn(5, 6))),
    case("LinearCrossEntropyLoss", 4, 5, bias=True, label_smoothing=0.1, on=(ROWS, LABELS)),
    case("FractionalMaxPool2d", 2, (4, 5), _random_samples=SAMPLES[..., :2], on=X2),
    case("FractionalMaxPool3d", 2, None, 0.7, True, _random_samples=SAMPLES, on=X3),
    case(
        "TransformerEncoderLayer",
        *(4, 2, 6, 0.0, "gelu", 0.1, False, True, False),
        on=(STEPS, HIDDEN, PADDED),
    ),
    case(
        "TransformerDecoderLayer",
        *(4, 2, 6, 0.0),
        batch_first=True,
        on=(randn(3, 2, 4), randn(3, 5, 4)),
        call={"memory_key_padding_mask": PADDED},
    ),
    case(
        "Transformer",
        *(4, 2, 2, 2, 6, 0.0),
        on=(STEPS, 2 * STEPS),
        call={"tgt_mask": HIDDEN, "src_key_padding_mask": PADDED, "tgt_key_padding_mask": PADDED},
    ),
    case("LSTMCell", 4, 6, on=ROWS),
    case("GRUCell", 4, 6, on=(ROWS[0], randn(6))),
]
RANDOM = ["Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "AlphaDropout", "FeatureAlphaDropout"]
INFERENCE = [
    *(c for c in WEIGHTED if c.id.startswith(("BatchNorm", "InstanceNorm2d"))),
    *(case(name, on=X1 if "1d" in name else X2) for name in [*RANDOM, "RReLU"]),
]


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
@pytest.mark.parametrize("name, args, kwargs, inputs, call", WEIGHTLESS + WEIGHTED)
def test_training(name, args, kwargs, inputs, call):
    same_layer(twins(name, *args, **kwargs), *inputs, **call)


@pytest.mark.parametrize("name, args, kwargs, inputs, call", INFERENCE)
def test_inference(name, args, kwargs, inputs, call):
    same_layer(twins(name, *args, **kwargs), *inputs, training=False, **call)


def test_every_leaf_is_one_that_plain_grad_takes():
    for name, args, kwargs, *_ in (each.values for each in WEIGHTLESS + WEIGHTED + INFERENCE):
        cls = getattr(nn, name)
        needs_key = "key" in inspect.signature(cls).parameters
        key = {"key": jnd.random.key(0)} if needs_key else {}
        if not name.startswith("Transformer"):  # They are made of the others.
            layer = jax.eval_shape(functools.partial(cls, *args, **kwargs, **key))
            assert all(x.dtype.kind == "f" for x in jax.tree.leaves(layer)), name


def test_every_layer_has_a_case():
    layers = {name for name in nn.__all__ if inspect.isclass(getattr(nn, name))}
    tested = {c.id for c in WEIGHTLESS + WEIGHTED + INFERENCE}
    containers = {"Context", "Layer", "ModuleDict", "ModuleList", "Remat", "Scan", "Sequential"}
    tested |= {"TransformerEncoder", "TransformerDecoder"}  # Inside Transformer.
    not_in_torch = {
        "GatedMLP",
        "GroupedQueryAttention",
        "KVCache",
        "MixtureOfExperts",
        "WindowCache",
        "RotaryEmbedding",
    }
    assert layers - tested == containers | not_in_torch | {
        "ParameterDict",
        "ParameterList",
        "Summary",
    }


@pytest.mark.parametrize(
    "name, args",
    [
        ("Linear", (900, 700)),
        ("Conv2d", (64, 600, 3, 1, 0, 1, 2)),
        ("ConvTranspose2d", (32, 600, 2)),
        ("Embedding", (100, 50)),
        ("MultiheadAttention", (512, 2, 0.0, True, True)),
        ("GRU", (20, 200)),
        ("Transformer", (512, 2, 1, 1, 512)),
        ("BatchNorm2d", (3,)),
    ],
)
def test_fresh_weights_are_drawn_as_torch_draws_them(name, args):
    torch.manual_seed(0)
    theirs = getattr(torch.nn, name)(*args).state_dict()
    key = {} if name == "BatchNorm2d" else {"key": jnd.random.key(0)}
    for entry, ours in nn.state_dict(getattr(nn, name)(*args, **key)).items():
        quartiles = [np.quantile(np.abs(x), [0.5, 0.9]) for x in (ours, theirs[entry].numpy())]
        np.testing.assert_allclose(*quartiles, rtol=0.2, err_msg=entry)


def test_lengths_act_as_a_packed_sequence():
    ours, theirs = twins("LSTM", 4, 6, 2, bidirectional=True)
    lengths = np.array([5, 2, 3])
    utils = torch.nn.utils.rnn
    packed, (h, c) = theirs(utils.pack_padded_sequence(torch.tensor(STEPS), lengths, False, False))
    junk = np.where(np.arange(5)[:, None, None] < lengths[:, None], STEPS, np.nan)
    results = jax.tree.leaves(ours(junk, lengths=lengths))
    for got, want in zip(results, (utils.pad_packed_sequence(packed)[0], h, c), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize(
    "name, args, inputs",
    [("LSTM", (4, 6, 2, True, False, 0.5), 1), ("MultiheadAttention", (4, 2, 0.5), 3)],
)
def test_dropout_inside_a_layer_acts_only_in_training(name, args, inputs):
    pair = twins(name, *args)
    same_layer(pair, *[STEPS] * inputs, training=False)
    dropped, _ = nn.train(pair[0], *[STEPS] * inputs, key=jnd.random.key(0))
    assert not np.allclose(dropped[0], pair[0](*[STEPS] * inputs)[0], atol=1e-3)
