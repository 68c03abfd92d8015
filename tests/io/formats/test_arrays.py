""".npy, .npz, IDX and .chdata, against NumPy and bytes laid out by hand."""

import gzip
import struct
from io import BytesIO

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jnd import io
from tests.io.helpers import assert_same, load, refused, saved, written
from tests.support.shared import shared

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4) / 4


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", ">i4", "i8", "f2", "f4", ">f4", "c8"])
@pytest.mark.parametrize("values", [X, X.T, X[:, ::2], X[:0], X[1, 1, 1]], ids=list("CFSE0"))
def test_npy_agrees_with_numpy_both_ways(values, dtype):
    values = np.asarray(values).astype(dtype)
    assert_same(load(written(np.save, values)), values)
    np.testing.assert_array_equal(np.load(BytesIO(saved(values, "npy"))), values, strict=True)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_versions(version):
    assert_same(load(written(np.lib.format.write_array, X, version)), X)


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_npz(write):
    arrays = load(written(write, x=X, turned=X.T, names=["cat", "dog"]))
    assert list(arrays) == ["x", "turned", "names"]
    assert_same(arrays["x"], X)
    assert_same(arrays["turned"], X.T)
    assert arrays["names"].tolist() == ["cat", "dog"]


def test_numpy_reads_our_npz():
    arrays = np.load(BytesIO(saved({"a": {"b": X}, "list": [1, 2], "file": 3}, "npz")))
    assert {k: v.tolist() for k, v in arrays.items()} == {
        "a.b": X.tolist(),
        "list": [1, 2],
        "file": 3,
    }
    assert list(np.load(BytesIO(saved(X, "npz")))) == ["arr_0"]


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_a_flipped_bit_in_npz_is_noticed(write):
    data = bytearray(written(write, x=np.random.default_rng(0).random(9999, np.float32)))
    data[30_000] ^= 1
    refused(data, "damaged")


def test_object_arrays_are_never_unpickled():
    objects = np.array([{}, None])
    refused(written(np.save, objects), "never unpickled")
    both = written(np.savez, x=X, objects=objects)
    refused(both, "never unpickled")
    assert_same(load(both, key="x"), X)


def test_a_lone_array_of_text_is_refused():
    refused(written(np.save, ["a"]), "dtype <U1")


def test_bfloat16_is_not_written_as_void():
    with pytest.raises(TypeError, match=r"bfloat16.*safetensors"):
        saved(jnp.ones(2, jnp.bfloat16), "npy")


def test_mnist():
    images = shared("data/mnist/t10k-images-idx3-ubyte.gz")
    pixels = np.frombuffer(gzip.decompress(images.read_bytes()), np.uint8, offset=16)
    assert_same(io.load(images), pixels.reshape(10_000, 28, 28))
    labels = io.load(shared("data/mnist/t10k-labels-idx1-ubyte.gz"))
    assert np.asarray(labels)[:5].tolist() == [7, 2, 1, 0, 4]


@pytest.mark.parametrize(
    ("code", "dtype"), [(8, "u1"), (9, "i1"), (11, ">i2"), (12, ">i4"), (13, ">f4"), (14, ">f8")]
)
def test_idx(code, dtype):
    values = (X * 4).astype(dtype)
    data = bytes([0, 0, code, 3]) + struct.pack(">3I", 2, 3, 4) + values.tobytes()
    assert saved(values, "idx") == gzip.decompress(saved(values, "idx.gz")) == data
    with jax.enable_x64():
        assert_same(load(data), values)
        assert_same(load(gzip.compress(data)), values)
    refused(data + b"\0", "more data")
    refused(gzip.compress(data + b"\0"), "more data")


def test_idx_by_its_customary_name_and_with_wide_integers(tmp_path):
    io.save(path := tmp_path / "train-labels-idx1-ubyte.gz", np.array([1, -70_000]))
    assert gzip.decompress(path.read_bytes()) == struct.pack(">HBBI2i", 0, 12, 1, 2, 1, -70_000)
    with pytest.raises(OverflowError, match="does not fit"):
        io.save(path, np.array([2**40]))


def chdata(values, field):
    header = [values.ndim, *values.shape] + [8 * values.itemsize] * field
    return struct.pack(f"<{len(header)}q", *header) + values.tobytes()


FORMS = [("f2", True), ("f4", True), ("f8", True), ("f4", False), ("f8", False)]


@pytest.mark.parametrize(("dtype", "field"), FORMS)
@pytest.mark.parametrize("shape", [(), (0,), (1,), (2,), (4,), (2, 2), (3, 0), (123,), (1, 28, 28)])
def test_chdata_in_both_forms(shape, dtype, field):
    """At 2 and 4 elements both forms fit the length, and 123 is the `{` that starts safetensors."""
    values = np.asarray(np.random.default_rng(0).standard_normal(shape), dtype)
    assert saved(values, "chdata", legacy=not field) == chdata(values, field)
    with jax.enable_x64():
        result = load(chdata(values, field))
        assert_same(result, values if values.size or field else values.astype("f4"))


def test_chdata_image_has_the_known_length():
    assert len(saved(np.zeros((1, 28, 28)), "chdata", legacy=True)) == 6304


def test_cut_off_chdata_is_not_taken_for_the_older_form():
    refused(chdata(X, True)[:-8], "cut off")


@pytest.mark.parametrize(
    ("values", "stored"),
    [
        (np.array([1, 2], np.int32), "f4"),
        (np.array([2**24 + 1], np.int32), "f8"),
        (np.array([True]), "f4"),
        (np.array([1.5], jnp.bfloat16), "f4"),
    ],
)
def test_chdata_stores_other_dtypes_exactly(values, stored):
    assert saved(values, "chdata") == chdata(values.astype(stored), True)


def test_chdata_refuses_what_floats_cannot_hold():
    with pytest.raises(ValueError, match="round"):
        saved(np.array([2**53 + 1]), "chdata")
    with pytest.raises(TypeError, match="real floats"):
        saved(np.array([1j]), "chdata")
