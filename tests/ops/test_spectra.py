import jax
import numpy as np
import pytest

import jnd

torch = pytest.importorskip("torch")
RNG = np.random.default_rng(0)


@pytest.mark.filterwarnings("ignore:A window was not provided")
@pytest.mark.parametrize(
    "n_fft, options",
    [
        (16, {}),
        (
            15,
            {"hop_length": 4, "win_length": 10, "window": RNG.random(10, "f"), "normalized": True},
        ),
        (8, {"hop_length": 11, "center": False, "onesided": False}),
        (9, {"win_length": 4, "pad_mode": "circular"}),
    ],
)
def test_stft_is_torchs_in_values_and_gradients(n_fft, options):
    x = RNG.normal(size=(2, 53)).astype("f")
    given = torch.tensor(x, requires_grad=True)
    theirs = {k: torch.tensor(v) if k == "window" else v for k, v in options.items()}
    want = torch.stft(given, n_fft, **theirs, return_complex=True)
    want.abs().sum().backward()
    np.testing.assert_allclose(jnd.fft.stft(x, n_fft, **options), want.detach(), atol=1e-5)
    grad = jax.jit(jax.grad(lambda x: abs(jnd.fft.stft(x, n_fft, **options).data).sum()))(x)
    np.testing.assert_allclose(grad, given.grad, atol=1e-4)


@pytest.mark.parametrize("scale, norm", [("slaney", "slaney"), ("htk", None)])
def test_mel_bands_are_those_of_transformers(scale, norm):
    utils, x = pytest.importorskip("transformers.audio_utils"), RNG.normal(size=900).astype("f")
    bands = utils.mel_filter_bank(65, 12, 50, 3500, 8000, norm, scale)
    want = utils.spectrogram(x, utils.window_function(128), 128, 40, power=2, mel_filters=bands)
    got = jnd.fft.mel_spectrogram(x, 8000, 128, 40, 12, 50, 3500, scale)
    np.testing.assert_allclose(got, want, rtol=1e-4)


def test_silence_has_a_gradient_and_a_short_signal_is_named():
    assert not jax.grad(lambda x: jnd.fft.mel_spectrogram(x).data.sum())(np.zeros(500, "f")).any()
    with pytest.raises(ValueError, match="200 samples is too short for n_fft=400"):
        jnd.fft.stft(np.zeros(200, "f"), 400)
