"""PyTorch checkpoints, against what torch reads and writes."""

import argparse
import collections
import enum
import json
import pickle
import sys
import zipfile
from io import BytesIO
from pathlib import Path, PureWindowsPath

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jnd
from jnd import io
from tests.io.helpers import (
    assert_same,
    checkpoint,
    load,
    refused,
    run_python,
    saved,
    unzipped,
    written,
    zipped,
)
from tests.support.reference import torch
from tests.support.shared import shared

pytestmark = pytest.mark.filterwarnings("ignore:.*(Sparse|TypedStorage|quantize|torch.jit|Complex)")

DTYPES = [
    *("bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"),
]
X = torch.arange(120.0).reshape(2, 3, 4, 5)


def dumped(value, **options):
    torch.save(value, file := BytesIO(), **options)
    return file.getvalue()


@pytest.fixture(params=[True, False], ids=["zip", "legacy"])
def reloaded(request):
    def reloaded(value, **options):
        return load(dumped(value, _use_new_zipfile_serialization=request.param, **options))

    return reloaded


def as_numpy(tensor):
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg()
    flat = torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.reshape(-1))
    dtype = jnp.dtype(str(tensor.dtype).removeprefix("torch."))
    return flat.view(torch.uint8).numpy().view(dtype).reshape(tensor.shape)


def plain(tree):
    if isinstance(tree, dict):
        return {key: plain(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [plain(value) for value in tree]
    if isinstance(tree, torch.Tensor | np.ndarray):
        array = as_numpy(tree) if isinstance(tree, torch.Tensor) else tree
        return array.shape, array.dtype.name, array.tobytes()
    return tree


def test_public_files_give_torchs_values_in_a_process_without_torch(tmp_path):
    root = shared("data/torch")
    listed = json.loads((root / "expected.json").read_text())
    paths = [root / name for name, entry in listed.items() if entry["format"] in ("zip", "legacy")]
    code = """if True:
        import pickle, sys, jax, numpy
        from jnd import io
        def host(tree):
            if isinstance(tree, dict | list | tuple):
                keyed = isinstance(tree, dict)
                return {k: host(v) for k, v in tree.items()} if keyed else list(map(host, tree))
            return numpy.asarray(tree) if hasattr(tree, "rank") else tree
        loaded = [host(io.load(path)) for path in sys.argv[2:]]
        assert "torch" not in sys.modules
        with open(sys.argv[1], "wb") as file:
            pickle.dump(loaded, file)
    """
    result = run_python(code, out := tmp_path / "out", *paths, JAX_ENABLE_X64="1")
    assert result.returncode == 0, result.stderr
    assert len(paths) > 80
    for path, ours in zip(paths, pickle.loads(out.read_bytes()), strict=True):
        assert plain(ours) == plain(torch.load(path, "cpu", weights_only=False)), path


def test_tensors_saved_from_cpp():
    path = shared("data/torch/gotch/file_multi.pt")
    with jax.enable_x64():
        ours = {name: np.asarray(array) for name, array in io.load(path).items()}
        assert_same(io.load(shared("data/torch/gotch/file.pt"), key="0"), [1.3, 29.7])
    assert plain(ours) == plain(torch.jit.load(path).state_dict())


def test_programs_are_told_apart_from_checkpoints():
    refused(shared("data/torch/tch_2022/foo.pt").read_bytes(), "TorchScript.*io.load_model")
    refused(shared("data/torch/tch_2019_05/foo.pt").read_bytes(), "legacy layout")
    refused(zipped({"m/archive_format": "pt2", "m/models/model.json": ""}), "io.load_model")


@pytest.mark.parametrize("name", DTYPES)
def test_dtypes_both_ways(name):
    tensor = (2 ** torch.arange(6.0)).reshape(2, 3).to(getattr(torch, name)).T
    with jax.enable_x64():
        assert_same(ours := load(dumped(tensor)), as_numpy(tensor))
    assert plain(torch.load(BytesIO(saved(ours, "pt")), weights_only=True)) == plain(tensor)


class Tagged(torch.Tensor):
    pass


def with_attribute(tensor):
    tensor.note = "kept by torch"
    return tensor


def test_views_flags_and_subclasses(reloaded):
    z = torch.complex(X, -X - 1)
    tensors = [
        *(
            X,
            X[1],
            X[1, 1, 1, 1],
            X[:, 1:, ::2, 3],
            X.permute(3, 2, 1, 0),
            X[:0],
            torch.empty(3, 0),
        ),
        *(X[0, 0, :, :1].expand(3, 4, 7), X.contiguous(memory_format=torch.channels_last)),
        *(X.flatten().unfold(0, 5, 2), z, z.conj(), z.clone().conj().imag, torch._neg_view(X)),
        *(torch.nn.Parameter(X), with_attribute(torch.nn.Parameter(X)), with_attribute(X + 1)),
        X.as_subclass(Tagged),
    ]
    for ours, tensor in zip(reloaded(tensors), tensors, strict=True):
        assert_same(ours, as_numpy(tensor.as_subclass(torch.Tensor)))


def test_random_strided_views(reloaded):
    rng, views = np.random.default_rng(0), []
    for rank in rng.integers(0, 5, 200):
        shape, strides = rng.integers(0, 4, rank).tolist(), rng.integers(0, 9, rank).tolist()
        views.append(X.as_strided(shape, strides, int(rng.integers(0, 50))))
    for ours, view in zip(reloaded(views), views, strict=True):
        assert_same(ours, view.numpy())


def test_sparse_tensors_become_dense(reloaded):
    matrix = torch.arange(24.0).reshape(4, 6) % 3
    batch, hybrid = torch.stack([matrix, -2 * matrix + 0]), torch.stack([matrix, matrix], dim=2)
    tensors = [
        *(matrix.to_sparse(), hybrid.to_sparse(2), torch.zeros(2, 2).to_sparse()),
        torch.sparse_coo_tensor([[0, 0, 2]], [1.0, 2.0, 3.0], (4,), check_invariants=True),
        *(matrix.to_sparse_csr(), matrix.to_sparse_csc(), batch.to_sparse_csr()),
        *(matrix.to_sparse_bsr((2, 3)), batch.to_sparse_bsc((2, 3))),
        *(hybrid.to_sparse_csr(dense_dim=1), torch.zeros(2, 2).to_sparse_csr()),
    ]
    for ours, tensor in zip(reloaded(tensors), tensors, strict=True):
        np.testing.assert_array_equal(ours, tensor.to_dense().numpy(), strict=True)


def test_quantised_tensors_become_floats(reloaded):
    scales, zeros = torch.tensor([0.5, 0.25, 2.0]), torch.tensor([0, 3, -7])
    tensors = [
        torch.quantize_per_tensor(X, 0.3, 5, torch.quint8),
        torch.quantize_per_channel(X, scales, zeros, 1, torch.qint8),
    ]
    for ours, tensor in zip(reloaded(tensors), tensors, strict=True):
        assert_same(ours, tensor.dequantize().numpy())


def test_a_whole_module_becomes_its_state_dict(reloaded):
    tied = torch.nn.Linear(2, 2, bias=False)
    model = torch.nn.Sequential(tied, torch.nn.Sequential(torch.nn.BatchNorm1d(2)), tied)
    model.register_buffer("cache", X, persistent=False)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model(torch.eye(2)).sum().backward()
    optimizer.step()
    ours = reloaded({"model": model, "optimizer": optimizer})
    assert list(ours["model"]) == list(model.state_dict())
    for name, tensor in model.state_dict().items():
        assert_same(ours["model"][name], tensor.numpy())
    assert ours["optimizer"].name == "torch.optim.sgd.SGD"


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_training_checkpoint(reloaded, protocol):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.eye(2)).sum().backward()
    optimizer.step()
    same = {
        "args": argparse.Namespace(lr=0.1, out=Path("runs/a"), other=PureWindowsPath("C:/a")),
        "counts": collections.Counter("aab"),
        "plain": [None, True, 2**80, -1.5, 1j, "é", b"\xff", b"", bytearray(b"a"), (), range(3)],
        "sets": [{1, (2, 3)}, frozenset("a"), set()],
        "scalars": {np.int64(3): np.float64(0.1), "f": np.float32(2), "s": np.str_("a")},
    }
    grid = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    arrays = [grid, grid.T, grid.transpose(1, 0, 2), grid.astype(">i2"), grid[:0]]
    ours = reloaded(
        {
            **same,
            "optimizer": optimizer.state_dict(),
            "torch": [X.shape, torch.device("cuda:1"), torch.bfloat16, np.dtype("i2")],
            "containers": [collections.defaultdict(list, a=[1]), collections.deque([1], 5)],
            "arrays": arrays,
            "names": np.array(["cat", "dog"]),
        },
        pickle_protocol=protocol,
    )
    for key, value in same.items():
        assert (type(ours[key]), ours[key]) == (type(value), value)
    assert ours["torch"] == [(2, 3, 4, 5), "cuda:1", jnp.bfloat16, np.int16]
    assert ours["containers"] == [{"a": [1]}, [1]]
    assert ours["names"].tolist() == ["cat", "dog"]
    for array, expected in zip(ours["arrays"], arrays, strict=True):
        assert_same(array, expected)
    assert ours["optimizer"]["param_groups"] == optimizer.state_dict()["param_groups"]
    assert_same(ours["optimizer"]["state"][1]["exp_avg"], optimizer.state[model.bias]["exp_avg"])


class Config(dict):
    pass


class Phase(enum.Enum):
    TRAIN = 1


def test_unknown_classes_keep_their_contents(reloaded):
    config = Config(scale=X)
    config.parent = config
    ours, phase, cls, meta = reloaded([config, Phase.TRAIN, Config, X.to("meta")])
    assert isinstance(ours, io.Placeholder) and ours.name.endswith(".Config")
    assert_same(ours.entries["scale"], X)
    assert ours.state["parent"] is ours and "Config" in repr(ours)
    assert (phase.args, cls.args) == ((1,), None)
    assert "meta" in meta.name
    assert list(io.inspect(BytesIO(dumped({"config": config})))) == ["config.scale"]


@pytest.mark.parametrize("call", [b"cos\nmkdir\n(V%b\ntR", b"(V%b\nios\nmkdir\n"])
def test_nothing_is_called(call, tmp_path):
    result = load(checkpoint(call % bytes(tmp_path / "made")))
    assert (result.name, result.args) == ("os.mkdir", (str(tmp_path / "made"),))
    assert not (tmp_path / "made").exists()


def test_nothing_is_imported(tmp_path, monkeypatch):
    (tmp_path / "stray_module.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    assert load(checkpoint(b"cstray_module\nThing\n)\x81")).name == "stray_module.Thing"
    assert "stray_module" not in sys.modules


def test_checksums_off():
    torch.serialization.set_crc32_options(False)
    try:
        data = dumped(X)
    finally:
        torch.serialization.set_crc32_options(True)
    with pytest.raises(zipfile.BadZipFile):
        unzipped(data)
    assert_same(load(data), X)


def test_a_flipped_bit_is_noticed():
    data = bytearray(dumped(X))
    data[data.index(X.numpy().tobytes()) + 9] ^= 1
    refused(data, "checksum")


def test_repacked_and_big_endian_archives():
    z = torch.complex(X, X + 1)
    records = unzipped(dumped([X[1].mT, z]))
    records = {name.replace("archive", "a b/c"): data for name, data in records.items()}
    swapped = {
        name: np.frombuffer(data, "f4").byteswap().tobytes()
        for name, data in records.items()
        if "/data/" in name
    }
    for data in (
        zipped({"__MACOSX/data.pkl": b"", "a b/": b"", **records}, zipfile.ZIP_DEFLATED),
        zipped(records | swapped | {"a b/c/byteorder": b"big"}),
    ):
        for ours, tensor in zip(load(data), [X[1].mT, z], strict=True):
            assert_same(ours, tensor)


def test_cut_off_legacy_file():
    data = dumped({"x": X[0, 0, 0].clone()}, _use_new_zipfile_serialization=False)
    for length in range(2, len(data)):
        refused(data[:length], "cut.off")


def test_torch_reads_what_we_write(tmp_path):
    x = jnd.NDArray(X.numpy())
    same = {"plain": [None, True, 2**70, 0.5, 1j, "é", b"\xff", b"", (), (1,), {3}, {}], 7: "seven"}
    other = {
        "tensors": [x, x, X.numpy().T, jnp.zeros((0, 2)), np.array(3), np.arange(2, dtype=">i4")],
        "odd": [x.shape, x.dtype, np.float64(2), Path("a"), argparse.Namespace(lr=1)],
        "counts": collections.Counter("aab"),
    }
    io.save(path := tmp_path / "x.pt", same | other)
    for mmap in (False, True):
        theirs = torch.load(path, weights_only=True, mmap=mmap)
        assert {key: theirs[key] for key in same} == same
        assert theirs["odd"] == [X.shape, torch.float32, 2.0, "a", {"lr": 1}]
        assert theirs["counts"].most_common(1) == [("a", 2)]
        for tensor, array in zip(theirs["tensors"], other["tensors"], strict=True):
            assert (tensor.shape, tensor.tolist()) == (array.shape, np.asarray(array).tolist())
            assert tensor.data_ptr() % 64 == 0
        assert theirs["tensors"][0].data_ptr() == theirs["tensors"][1].data_ptr()
    with pytest.raises(TypeError, match=r"object at 'a\.0'"):
        io.save(path, {"a": [object()]})


@pytest.mark.parametrize("part", [slice(None), slice(1, None)], ids=["whole", "view"])
def test_the_checksums_of_a_large_file_are_verified(part):
    values = torch.ones(9 << 20)
    data = bytearray(written(lambda file: torch.save({"a": values[part], "b": values + 1}, file)))
    data[len(data) // 4] ^= 1
    refused(data, "CRC")
    assert load(data, key="b")[0] == 2
    assert np.count_nonzero(np.asarray(load(data, verify=False)["a"]) != 1) == 1


@pytest.mark.filterwarnings("ignore")
def test_an_unknown_dtype_blocks_only_itself():
    packed = torch.arange(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    nibbles = torch.quantize_per_tensor(torch.ones(4), 0.5, 0, torch.quint4x2)
    data = written(lambda file: torch.save({"w": packed, "q": nibbles, "s": torch.ones(1)}, file))
    loaded = load(data)
    assert loaded["s"].tolist() == [1]
    assert loaded["w"].view(np.uint8).tolist() == [0, 1]
    assert isinstance(loaded["q"], io.Placeholder)
    refused(data, "float4_e2m1fn_x2.*JAX lacks", key="w")
