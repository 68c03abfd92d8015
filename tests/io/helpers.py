"""What the tests of jnd.io share."""

import os
import subprocess
import sys
import zipfile
from io import BytesIO

import jax
import numpy as np
import pytest

import jnd
from jnd import io
from tests.support.shared import ROOT


def assert_same(ours, expected):
    """An NDArray with exactly these values, in the dtype that JAX holds them in."""
    expected = np.asarray(expected)
    expected = expected.astype(jax.dtypes.canonicalize_dtype(expected.dtype.newbyteorder("=")))
    assert isinstance(ours, jnd.NDArray)
    assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype)
    assert np.asarray(ours).tobytes() == expected.tobytes()


def saved(value, format, **options):
    """The bytes that `io.save` writes."""
    file = BytesIO()
    io.save(file, value, format=format, **options)
    return file.getvalue()


def written(write, *args, **options):
    """The bytes that another library's `write(file, ...)` writes."""
    file = BytesIO()
    write(file, *args, **options)
    return file.getvalue()


def load(data, **options):
    return io.load(BytesIO(data), **options)


def refused(data, cause, **options):
    with pytest.raises(io.LoadError, match=cause):
        load(data, **options)


def zipped(records, compression=zipfile.ZIP_STORED):
    file = BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, data in records.items():
            archive.writestr(name, data)
    return file.getvalue()


def unzipped(data):
    with zipfile.ZipFile(BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def checkpoint(opcodes, storage=b""):
    """A zip checkpoint around a hand-written pickle, with one storage under the key "0"."""
    return zipped({"a/data.pkl": b"\x80\x02" + opcodes + b".", "a/data/0": storage})


def tensor(shape, strides, offset=0, count=4):
    """The opcodes for a float32 view of the storage "0", which claims `count` elements."""

    def ints(values):
        return b"".join(b"L%dL\n" % n for n in values)

    storage = b"(Vstorage\nctorch\nFloatStorage\nV0\nVcpu\n%btQ" % ints([count])
    view = b"%b(%bt(%bt" % (ints([offset]), ints(shape), ints(strides))
    return b"ctorch._utils\n_rebuild_tensor_v2\n(%b%b\x89}tR" % (storage, view)


def run_python(code, *args, **environment):
    """Run `code` in a new process."""
    command, env = [sys.executable, "-c", code, *map(str, args)], os.environ | environment
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=300)
