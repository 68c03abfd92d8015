"""Files that ask for too much, and files damaged at random."""

import gzip
import pickle
import random
import struct
import sys
import zipfile
import zlib
from argparse import Namespace
from io import BytesIO

import numpy as np
import pytest

from jnd import io
from tests.io.helpers import (
    assert_same,
    checkpoint,
    load,
    refused,
    run_python,
    saved,
    tensor,
    unzipped,
    written,
    zipped,
)

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def png(side):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">2I5B", side, side, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT" + zlib.compress(b"\0"))


def npy(shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    return written(np.lib.format.write_array_header_1_0, header)


def safetensors(count):
    header = b'{"x":{"dtype":"U8","shape":[%d],"data_offsets":[0,%d]}}' % (count, count)
    return struct.pack("<Q", len(header)) + header


DOUBLING = b")" + b"2\x86" * 80  # A tuple of two of the tuple before, eighty times over.
GREEDY = {
    "npy": (npy((10**6, 10**6)), "cut off"),
    "npz": (zipped({"x.npy": npy((10**6, 10**6))}, zipfile.ZIP_DEFLATED), "cut off"),
    "empty-but-huge": (npy((0, 2**62, 2**62)), "impossibly large"),
    "negative": (npy((-1,)), "negative"),
    "chdata": (struct.pack("<4q", 2, 10**6, 10**6, 32), "cut off"),
    "idx": (b"\0\0\x08\x02" + b"\x01\0\0\0" * 2, "cut off"),
    "gzip": (gzip.compress(b"\0\0\x08\x02" + b"\x01\0\0\0" * 2), "cut off"),
    "safetensors": (safetensors(10**12), "cut off"),
    "safetensors-header": (struct.pack("<Q", 2**60) + b'{"', "cut off"),
    "pixels": (png(60_000), "pixels="),
    "png": (png(16_000), "cut off"),
    "pickle": (zipped({"a/data.pkl": b"]" * 10**7}, zipfile.ZIP_DEFLATED), "expanded_bytes="),
    "storage": (checkpoint(tensor([4], [1], count=10**12), bytes(16)), "cut off"),
    "size": (checkpoint(tensor([10**12], [1]), bytes(16)), "reach past"),
    "offset": (checkpoint(tensor([4], [1], offset=1), bytes(16)), "reach past"),
    "stride": (checkpoint(tensor([2], [-1], offset=3), bytes(16)), "bad stride"),
    "stride-0": (checkpoint(tensor([10**12], [0]), bytes(16)), "expanded_bytes="),
    "rank": (checkpoint(tensor([1] * 999, [1] * 999), bytes(16)), "rank="),
    "bytes": (checkpoint(b"\x8e" + struct.pack("<Q", 2**50)), "cut off"),
    "bytearray": (checkpoint(b"cbuiltins\nbytearray\nL99999999999L\n\x85R"), "expected bytes"),
    "nesting": (checkpoint(b"]" * 20_000 + b"a" * 19_999), "nesting="),
    "deep-key": (checkpoint(b"})" + b"\x85" * 20_000 + b"Ns"), "nesting="),
    "doubling-key": (checkpoint(b"}" + DOUBLING + b"Ns"), "expanded_bytes="),
}


@pytest.mark.parametrize("name", GREEDY)
def test_greedy_files_are_refused(name):
    refused(*GREEDY[name])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_they_are_refused_under_a_memory_cap(tmp_path):
    for name, (data, _) in GREEDY.items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "allowed").write_bytes(checkpoint(tensor([2**27], [0]), bytes(16)))
    code = """if True:
        import pathlib, resource, sys
        from jnd import io
        pages = int(open("/proc/self/statm").read().split()[0])
        resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 2**28,) * 2)
        for path in pathlib.Path(sys.argv[1]).iterdir():
            try:
                io.load(path)
            except io.LoadError as error:
                print(path.name + ":memory" * isinstance(error, MemoryError))
    """
    result = run_python(code, tmp_path)
    assert sorted(result.stdout.split()) == sorted([*GREEDY, "allowed:memory"]), result.stderr


def test_shared_containers_are_not_unfolded():
    doubled = load(checkpoint(DOUBLING))
    assert doubled[0] is doubled[1]
    with pytest.raises(io.LoadError, match="expanded_bytes="):
        io.inspect(BytesIO(checkpoint(DOUBLING)))


ZEROS = np.zeros(10**5, np.uint8)


@pytest.mark.parametrize(
    ("data", "name", "needed"),
    [
        (saved(np.zeros((1,) * 40, np.uint8), "npy"), "rank", 40),
        (checkpoint(b"]" * 250 + b"a" * 249), "nesting", 250),
        (saved(np.zeros((5, 7)), "png"), "pixels", 35),
        (saved(ZEROS, "idx.gz"), "expanded_bytes", 10**5),
        (written(np.savez_compressed, ZEROS), "expanded_bytes", 10**5),
    ],
    ids=["rank", "nesting", "pixels", "gzip", "deflate"],
)
def test_a_limit_can_be_moved(data, name, needed):
    refused(data, rf"Limits\({name}=", limits=io.Limits(**{name: needed - 1}))
    assert len(load(data, limits=io.Limits(**{name: needed}))) > 0


def test_data_that_is_really_there_is_not_limited():
    assert_same(load(saved(ZEROS, "npy"), limits=io.Limits(expanded_bytes=0)), ZEROS)


def mutations(data, count):
    rng = random.Random(len(data))
    for _ in range(count):
        changed = bytearray(data)
        for _ in range(rng.choice([1, 1, 2, 4])):
            at, other = rng.randrange(len(changed)), rng.randrange(len(data))
            changed[at : at + rng.choice([0, 1, 1, 1, 1, 4])] = rng.choice(
                [rng.randbytes(1), rng.randbytes(1), b"\0", b"\xff" * 4, b"", data[other:][:9]]
            )
        yield bytes(changed)


def assert_value_or_refusal(files):
    outcomes = set()
    for data in files:
        try:
            io.inspect(BytesIO(data))
            load(data, limits=io.Limits(expanded_bytes=2**24, pixels=2**20))
            outcomes.add("value")
        except io.LoadError:
            outcomes.add("refusal")
    assert outcomes == {"value", "refusal"}


@pytest.mark.filterwarnings("ignore")
class TestMutations:
    count = 500

    @pytest.mark.parametrize(
        "format", ["npy", "npz", "chdata", "idx", "idx.gz", "safetensors", "pt", "png", "jpg"]
    )
    def test_each_format(self, format):
        assert_value_or_refusal(mutations(saved(X / 5, format), self.count))

    def test_deflated_npz(self):
        assert_value_or_refusal(mutations(written(np.savez_compressed, X, X.T), self.count))

    def test_legacy_checkpoint(self):
        torch = pytest.importorskip("torch")
        views = dict(zip("ab", torch.arange(10.0).split([4, 6]), strict=True))
        data = written(lambda file: torch.save(views, file, _use_new_zipfile_serialization=False))
        assert_value_or_refusal(mutations(data, self.count))

    @pytest.mark.parametrize("protocol", [1, 2, 5])
    def test_pickled_objects(self, protocol):
        objects = [Namespace(a={1}), X, np.float32(1), {(1, 2): b"x"}, range(3), 1j]
        changed = mutations(pickle.dumps(objects, protocol), self.count)
        assert_value_or_refusal(zipped({"a/data.pkl": data}) for data in changed)

    def test_pickled_tensors(self):
        """Inside the zip, so that the checksum does not catch the damage first."""
        torch = pytest.importorskip("torch")
        x, file = torch.eye(4), BytesIO()
        quantised = torch.quantize_per_tensor(x, 0.5, 1, torch.qint8)
        kinds = [x.T, x.to_sparse(), x.to_sparse_bsr(2), x.cfloat().conj(), quantised]
        torch.save([*kinds, x.to(torch.uint16), torch.nn.Linear(1, 1)], file)
        records = unzipped(file.getvalue())
        changed = mutations(records["archive/data.pkl"], 2 * self.count)
        assert_value_or_refusal(zipped(records | {"archive/data.pkl": data}) for data in changed)
