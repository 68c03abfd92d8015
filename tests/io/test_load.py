"""What `load` and `inspect` do for every format."""

import gzip
import os
import pickle
import tarfile
import warnings
from io import BytesIO, StringIO

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jnd import io, nn
from jnd.io._base.byte_reader import Source
from tests.io.helpers import assert_same, load, refused, saved, written, zipped

X = np.arange(6, dtype=np.float32).reshape(2, 3)
FORMATS = ["npy", "npz", "chdata", "idx", "idx.gz", "safetensors", "pt"]
RUN = {"epoch": 3, "net": {"fc.weight": X, "steps": np.array(5)}, "state": {0: [X + 1]}}


def only(value):
    return value["arr_0"] if isinstance(value, dict) else value


@pytest.mark.parametrize("format", FORMATS)
def test_content_tells_the_format_from_any_kind_of_file(format, tmp_path):
    io.save(path := tmp_path / f"x.{format.upper()}", X)
    data = path.read_bytes()
    misnamed = path.rename(tmp_path / "ünï cöde.jpg")
    read_end, write_end = os.pipe()
    os.write(write_end, data)
    os.close(write_end)
    later = BytesIO(b"junk" + data)
    later.seek(4)
    with misnamed.open("rb") as opened, open(read_end, "rb") as pipe:
        for file in (misnamed, str(misnamed), opened, BytesIO(data), later, pipe):
            assert_same(only(io.load(file)), X)
        assert not opened.closed


@pytest.mark.parametrize("format", [*FORMATS, "jpg"])
def test_every_cut_off_file_is_refused(format):
    data = saved(X / 5, format)
    for length in range(len(data) - 2 * (format == "jpg")):  # A JPEG ends with a bare marker.
        refused(data[:length], "cut off|empty")


@pytest.mark.parametrize("read", [io.load, io.inspect, io.load_image])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html><title>404</title>", "HTML"),
        (b"\xef\xbb\xbf<HTML>", "HTML"),
        (b'<?xml version="1.0"?><Error>', "XML"),
        (tarfile.TarInfo("a").tobuf(), "tar archive"),
        (pickle.dumps({"a": 1}), "plain pickle"),
        (b"Entry not found", "Entry not found"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_files_are_named_with_their_cause(read, data, cause, tmp_path):
    (path := tmp_path / "weights.pt").write_bytes(data)
    with pytest.raises(io.LoadError, match=rf"weights\.pt: .*{cause}") as caught:
        read(path)
    assert isinstance(caught.value, ValueError)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_other_archives_say_what_to_do():
    refused(zipped({"model.pt": b""}), "Unpack it.*model.pt")
    refused(gzip.compress(saved(X, "pt")), "gunzip")
    refused(b'{"error": "no such file"}', "JSON")


def test_what_is_not_a_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.pt"):
        io.load(tmp_path / "absent.pt")
    with pytest.raises(TypeError, match='"rb"'):
        io.load(StringIO())
    with pytest.raises(TypeError, match="BytesIO"):
        io.load(saved(X, "npy"))


@pytest.mark.parametrize("key", ["net.fc.weight", "net/fc.weight", ("net", "fc.weight")])
def test_key(key):
    assert_same(load(saved(RUN, "pt"), key=key, rank=2), X)


@pytest.mark.parametrize("format", ["pt", "npz", "safetensors"])
def test_inspect_gives_names_that_key_takes(format):
    data = saved(RUN, format)
    found = io.inspect(BytesIO(data))
    assert found["net.fc.weight"] == ((2, 3), np.float32)
    assert found["net.steps"] == ((), np.int64)
    assert found["state.0.0"].shape == (2, 3)
    assert all(load(data, key=name).shape == info.shape for name, info in found.items())
    assert sorted(load(data, key="net")) == ["fc.weight", "steps"]


@pytest.mark.parametrize("format", ["pt", "npz", "safetensors"])
def test_inspect_and_key_leave_the_rest_unread(format):
    class Counting(BytesIO):
        count = 0

        def read(self, size=-1):
            self.count += len(data := super().read(size))
            return data

    data = saved({"big": np.zeros(10**6, np.float32), "small": X}, format)
    for read in (io.inspect, lambda file: io.load(file, key="small")):
        read(file := Counting(data))
        assert file.count < 100_000


def test_missing_key_and_wrong_rank(tmp_path):
    io.save(path := tmp_path / "run.pt", RUN)
    for options, cause in [
        ({"key": "nett"}, "no entry 'nett'.*Did you mean 'net'.*'epoch', 'net', 'state'"),
        ({"key": "epoch.x"}, "no entry 'epoch.x'"),
        ({"key": "net.fc.weight", "rank": 3}, r"rank 3.*rank 2 with shape \(2, 3\)"),
        ({"rank": 2}, "dict.*key="),
    ]:
        with pytest.raises(io.LoadError, match=rf"run\.pt: .*{cause}"):
            io.load(path, **options)


@pytest.mark.parametrize("format", FORMATS)
def test_narrowing_float64_warns_unless_asked_for(format):
    data = saved(values := np.array([0.1, np.inf, 1e-60, 3e9 + 0.1]), format)
    with pytest.warns(UserWarning, match="float64.*dtype=.*jax_enable_x64") as caught:
        assert_same(only(load(data)), values)
    assert [warning.filename.endswith("helpers.py") for warning in caught] == [True]
    with warnings.catch_warnings(action="error"):
        assert_same(only(load(data, dtype=jnp.float32)), values)
        with jax.enable_x64():
            assert_same(only(load(data)), values)


@pytest.mark.parametrize(
    "wide", [[1, 2**40], [1e300], [1.0, 123456789.0], [1.7e9, 1.7e9 + 0.5], [1e-60, 0.0]]
)
def test_values_too_wide_for_32_bits(wide):
    wide = np.array(wide)
    with pytest.raises(OverflowError, match=r"BytesIO.*jax_enable_x64") as caught:
        load(written(np.save, wide))
    assert isinstance(caught.value, io.LoadError)
    with pytest.warns(UserWarning, match="stay 64-bit NumPy"):
        both = load(saved({"x": X, "wide": wide}, "pt"))
    assert_same(both["x"], X)
    np.testing.assert_array_equal(both["wide"], wide, strict=True)


def test_dtype():
    assert_same(load(saved(np.arange(3), "npy"), dtype="float16"), np.arange(3, dtype="f2"))
    net = load(saved(RUN, "pt"), key="net", dtype=jnp.bfloat16)
    assert_same(net["fc.weight"], X.astype(jnp.bfloat16))
    assert_same(net["steps"], 5)
    refused(saved(np.array([300]), "npy"), "300 does not fit in uint8", dtype="uint8")
    refused(saved(X / 5, "png"), "floats from 0 to 1", dtype="uint8")
    refused(saved(np.array([1j]), "npy"), "real part", dtype="float32")
    with pytest.raises(ValueError, match="jax_enable_x64"):
        load(saved(X, "npy"), dtype="float64")


def test_true_is_one_whatever_byte_the_file_has():
    assert_same(load(saved(np.array([False, True]), "npy")[:-1] + b"\x07"), [False, True])


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU shares the host's memory")
@pytest.mark.parametrize("format", ["pt", "npz", "safetensors"])
def test_large_arrays_are_adopted_without_a_copy(format, tmp_path, monkeypatch):
    arrays = {str(i): np.arange(2**19, dtype=np.float32) + i for i in range(3)}
    io.save(path := tmp_path / f"x.{format}", arrays)
    buffers, read = [], Source.buffer
    monkeypatch.setattr(Source, "buffer", lambda *args: buffers.append(b := read(*args)) or b)
    for name, array in io.load(path).items():
        assert_same(array, arrays[name])
        assert array.data.unsafe_buffer_pointer() in [b.ctypes.data for b in buffers]


@pytest.mark.parametrize("open_file", [io.load, io.load_model])
@pytest.mark.parametrize(
    ("data", "name"),
    [
        (b"\x08\x08\x12\x07pytorch\x1a\x032.9" + bytes(40), "ONNX"),
        (b"GGUF\x03" + bytes(40), "GGUF"),
        (b"\x1c\0\0\0TFL3" + b"\1" * 40, "TensorFlow Lite"),
        (zipped({"config.json": "{}", "model.weights.h5": ""}), "Keras"),
        (b"Dear reader", "starts with"),
    ],
)
def test_a_refusal_names_the_file_and_gives_no_useless_advice(open_file, data, name):
    with pytest.raises(io.LoadError, match=name) as refusal:
        open_file(BytesIO(data))
    assert "io.load" not in str(refusal.value) and "Unpack" not in str(refusal.value)


@pytest.mark.parametrize("format", ["pt", "safetensors", "npz"])
def test_control_characters_in_keys_are_escaped(format):
    key = "a\x1b[2J\n\x07"
    data, layer = saved({key: np.ones(2, "f")}, format), nn.Linear(1, 1, key=jax.random.key(0))
    wrong = [{"like": like} for like in (layer, {key: np.ones(3)}, {key: np.ones(2, int)}, [1])]
    for options in (*wrong, {"key": "a\x1b[2K"}, {"rank": 1}):
        with pytest.raises(io.LoadError, match=r"a\\x1b\[2J\\n\\x07"):
            load(data, **options)
