import jax.numpy as jnp
import numpy as np
import pytest

from jnd.nn.functional._recurrent import GATES, CellWeights, recurrence
from tests.kernels.compare import check, check_transforms, draws, normal
from tests.support.reference import torch

NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def case(kind, rng, steps, batch, hidden, lengths=None):
    """Both directions share their weights. The result joins the outputs and the final states."""
    count = 2 if kind == "lstm" else 1

    def ours(x, state, *weights):
        y, last = recurrence(kind, x, list(state), [CellWeights(*weights)] * 2, True, lengths)
        return jnp.concatenate([each.data.ravel() for each in (y, *last)])

    def theirs(x, state, *weights):
        make = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}.get(kind, torch.nn.RNN)
        options = {"nonlinearity": kind} if make is torch.nn.RNN else {}
        layer = make(3, hidden, bidirectional=True, **options).double()
        named = {
            f"{k}_l0{end}": w
            for k, w in zip(NAMES, weights, strict=True)
            for end in ("", "_reverse")
        }
        if lengths is not None:
            x = torch.nn.utils.rnn.pack_padded_sequence(x, lengths.tolist(), enforce_sorted=False)
        y, last = torch.func.functional_call(
            layer, named, (x, tuple(state) if count > 1 else state[0])
        )
        if lengths is not None:
            y = torch.nn.utils.rnn.pad_packed_sequence(y, total_length=steps)[0]
        return torch.cat([each.ravel() for each in (y, *(last if count > 1 else [last]))])

    gates = GATES[kind] * hidden
    weights = [normal(rng, gates, *more) / hidden**0.5 for more in ([3], [hidden], [], [])]
    return (
        ours,
        theirs,
        normal(rng, steps, batch, 3),
        normal(rng, count, 2, batch, hidden),
        *weights,
    )


@draws(12)
def test_any_recurrence(form, seed):
    rng = np.random.default_rng(seed)
    steps, batch, hidden = (
        int(rng.integers(1, 9)),
        rng.integers(1, 16),
        int(rng.choice([5, 16, 67, 140])),
    )
    lengths = rng.integers(1, steps + 1, batch) if seed % 3 == 0 else None
    check(form, *case(list(GATES)[seed % 4], rng, steps, batch, hidden, lengths))


def test_a_nan_stays_in_its_own_sequence(form):
    ours, theirs, x, *rest = case("lstm", np.random.default_rng(0), 4, 3, 9)
    x[2, 1, 0] = np.nan
    check(form, ours, theirs, x, *rest, gradients=False)


@pytest.mark.parametrize("form, kind", [("native", "lstm"), ("portable", "gru")], indirect=["form"])
def test_transforms(form, kind):
    check_transforms(form, *case(kind, np.random.default_rng(0), 3, 2, 4))
