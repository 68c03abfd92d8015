import wave
from io import BytesIO

import numpy as np
import pytest

from jnd import io

soundfile = pytest.importorskip("soundfile")


def tones(rate):
    """A second of a different tone in each of two channels."""
    return 0.5 * np.sin(2 * np.pi * np.array([[440], [1000]]) * np.arange(rate) / rate)


def test_a_wav_gives_its_levels_exactly(tmp_path):
    levels = np.random.default_rng(0).integers(-(2**15), 2**15, (99, 2), np.int16)
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((2, 2, 8000, 0, "NONE", ""))
        file.writeframes(levels.tobytes())
    samples, rate = io.load_audio(tmp_path / "a.wav")
    assert rate == 8000 and samples.dtype == np.float32
    np.testing.assert_array_equal(samples, levels.T / 2**15)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.ogg", "a.mp3"])
def test_each_format_is_resampled(tmp_path, name):
    soundfile.write(tmp_path / name, tones(44100).T, 44100)
    samples, rate = io.load_audio(BytesIO((tmp_path / name).read_bytes()), rate=16000)
    assert rate == 16000 and samples.shape == (2, 16000)
    np.testing.assert_allclose(samples[:, 900:-900], tones(16000)[:, 900:-900], atol=0.06)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.ogg"])
def test_a_file_that_was_cut_is_refused(tmp_path, name):
    soundfile.write(path := tmp_path / name, np.random.default_rng(0).random(99999) - 0.5, 8000)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(io.LoadError, match=r"cut short|damaged"):
        io.load_audio(path)


def test_other_files_are_named(tmp_path):
    with pytest.raises(io.LoadError, match=r"test_audio\.py: it is not audio"):
        io.load_audio(__file__)
    soundfile.write(tmp_path / "a.flac", np.zeros(10**6), 8000)
    with pytest.raises(io.LoadError, match="expanded_bytes"):
        io.load_audio(tmp_path / "a.flac", limits=io.Limits(expanded_bytes=10**6))
