"""Safetensors and sets of shards, against the library."""

import json
import os
import struct
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy as reference
from safetensors import SafetensorError

from jnd import io
from tests.io.helpers import assert_same, load, refused, run_python, saved

ARRAYS = {f"layer.{i}": np.full((2, 3), i, np.float32) for i in range(5)}


def test_every_dtype_agrees_with_the_library():
    names = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8"]
    arrays = {name: np.arange(6).reshape(2, 3).astype(name).T for name in names}
    arrays |= {"empty": np.zeros((0, 2), "f4"), "scalar": np.array(1, "f4")}
    for name, theirs in reference.load(saved(arrays, "safetensors")).items():
        np.testing.assert_array_equal(theirs, arrays[name], strict=True)
    arrays |= {n: np.array([1, 2], jnp.dtype(n)) for n in ("bfloat16", "float8_e4m3fn")}
    with jax.enable_x64():
        ours = load(reference.save({name: array.copy() for name, array in arrays.items()}))
        for name, array in arrays.items():
            assert_same(ours[name], array)


@pytest.mark.parametrize("length", [0x80, 0x280, 0x4D42, 0x8B1F, 0x80000])
def test_a_header_length_that_looks_like_a_magic_number(length):
    header = b'{"x":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'.ljust(length)
    assert_same(load(struct.pack("<Q", length) + header + b"\x07")["x"], np.array([7], np.uint8))


def test_a_newer_version_is_refused():
    refused(reference.save(ARRAYS, {"jnd_format_version": "2"}), "version '2'.*upgrade")


@pytest.mark.parametrize(
    ("value", "error", "cause"),
    [
        ({"a.b": 1, "a": {"b": 2}}, ValueError, "both be named 'a.b'"),
        ({"a": {"b": "text"}}, TypeError, "str at 'a.b'"),
        ({"__metadata__": 1}, ValueError, "__metadata__"),
        ({"a": np.ma.array([1], mask=[True])}, TypeError, "mask"),
    ],
)
def test_what_cannot_be_saved(value, error, cause):
    with pytest.raises(error, match=cause):
        saved(value, "safetensors")


@pytest.fixture
def index(tmp_path):
    places = {name: f"part{i % 2}.safetensors" for i, name in enumerate(ARRAYS)}
    for shard in set(places.values()):
        reference.save_file(
            {k: v for k, v in ARRAYS.items() if places[k] == shard}, tmp_path / shard
        )
    path = tmp_path / "model.safetensors.index.json"
    path.write_text(json.dumps({"metadata": {}, "weight_map": places}, indent=2))
    return path


def test_reading_shards(index):
    loaded = io.load(index)
    assert list(loaded) == list(io.inspect(index)) == list(ARRAYS)
    for name, array in ARRAYS.items():
        assert_same(loaded[name], array)
    assert_same(io.load(index, key="layer.3"), ARRAYS["layer.3"])


@pytest.mark.parametrize(
    ("shard", "cause"),
    [
        ("absent.safetensors", "absent.safetensors.*No such file"),
        ("part1.safetensors", "does not hold it"),
        ("../part0.safetensors", "outside"),
        ("/part0.safetensors", "outside"),
        ("model.safetensors.index.json", "unknown format"),
    ],
)
def test_a_wrong_index(index, shard, cause):
    index.write_text(json.dumps({"weight_map": {"layer.0": shard}}))
    with pytest.raises(io.LoadError, match=rf"index\.json: .*{cause}"):
        io.load(index)


def test_writing_shards_replaces_the_set_and_nothing_else(index):
    for shift in (1, 2):
        io.save(index, {name: array + shift for name, array in ARRAYS.items()}, shard_bytes=48)
        places = json.loads(index.read_text())["weight_map"]
        assert len(set(places.values())) == 3
        others = {path.name for path in index.parent.iterdir()} - {index.name, *places.values()}
        assert others == {"part0.safetensors", "part1.safetensors"}
        for name, shard in places.items():
            theirs = reference.load_file(index.with_name(shard))[name]
            np.testing.assert_array_equal(theirs, ARRAYS[name] + shift)


def test_a_set_that_fails_midway_leaves_the_old_one(tmp_path):
    io.save(index := tmp_path / "m.safetensors.index.json", ARRAYS, shard_bytes=1)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    spoilt = {name: -array for name, array in ARRAYS.items()} | {"layer.4": np.zeros(1, "c16")}
    with pytest.raises(TypeError, match="complex128"):
        io.save(index, spoilt, shard_bytes=1)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def with_header(entries, data):
    header = json.dumps(entries).encode()
    return struct.pack("<Q", len(header)) + header + data


def entry(dtype, shape, *offsets):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize("dtype", ["F4", "NOT_YET_INVENTED"])
def test_an_unknown_dtype_blocks_only_itself(dtype):
    data = with_header({"w": entry(dtype, [2, 2], 0, 2), "s": entry("U8", [1], 2, 3)}, b"\1\2\3")
    loaded = load(data)
    assert loaded["s"].tolist() == load(data, key="s").tolist() == [3]
    assert loaded["w"][dtype].tolist() == [[1], [2]]
    refused(data, f"{dtype}.*JAX lacks", key="w")


@pytest.mark.parametrize(
    "entries",
    [
        {"a": entry("U8", [2], 0, 2), "b": entry("U8", [3], 1, 4)},
        {"a": entry("U8", [1], 0, 1), "b": entry("U8", [2], 2, 4)},
        {"a": entry("U8", [3], 0, 3)},
        {"a": entry("U8", [3], 0, 4)},
        {"a": entry("U8", [5], 0, 5)},
        {"a": entry("U8", [4], 0, 4.0)},
        {"a": entry("U8", [-2, -2], 0, 4)},
        {"a": {"dtype": "U8"}},
    ],
)
def test_a_header_that_the_library_refuses_is_refused(entries):
    data = with_header(entries, b"1234")
    with pytest.raises(SafetensorError):
        reference.load(data)
    refused(data, "damaged")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_one_entry_needs_no_address_space_for_the_rest(tmp_path):
    entries = {"b": entry("U8", [1], 0, 1), "a": entry("U8", [2**33], 1, 1 + 2**33)}
    (path := tmp_path / "sparse.safetensors").write_bytes(with_header(entries, b"\7"))
    os.truncate(path, path.stat().st_size + 2**33)
    code = """if True:
        import resource, sys, jnd
        jnd.io.load(sys.argv[1], key="b")
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**30,) * 2)
        print(list(jnd.io.inspect(sys.argv[1])), jnd.io.load(sys.argv[1], key="b").item())"""
    assert run_python(code, path).stdout == "['a', 'b'] 7\n"
