"""A write that fails leaves the old file whole."""

import errno
import signal

import numpy as np
import pytest

from jnd import io
from tests.io.helpers import assert_same, run_python

resource = pytest.importorskip("resource")

OLD = np.zeros((2, 2), np.uint8)
NOISE = np.random.default_rng(0).integers(0, 256, (3, 200, 200), dtype=np.uint8)
FORMATS = ["npy", "npz", "chdata", "idx", "idx.gz", "safetensors", "pt", "png"]


@pytest.mark.parametrize(
    ("save", "format"), [*((io.save, format) for format in FORMATS), (io.save_image, "bmp")]
)
def test_a_full_disk(save, format, tmp_path):
    """A cap on file sizes makes the system refuse a write midway, as a full disk does."""
    save(path := tmp_path / f"x.{format}", OLD)
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            save(path, NOISE)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_a_kill(tmp_path):
    io.save(path := tmp_path / "x.pt", OLD)
    code = """if True:
        import resource, signal, sys, numpy
        from jnd import io
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # Passing the cap now kills the process.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
        io.save(sys.argv[1], numpy.ones(10**6))
    """
    assert run_python(code, path).returncode == -signal.SIGXFSZ
    assert [partial.stat().st_size for partial in tmp_path.glob(".*.partial")] == [500_000]
    assert_same(io.load(path), OLD)


def test_links_and_permissions_are_kept(tmp_path):
    io.save(real := tmp_path / f"{'long' * 60}.npy", OLD)
    real.chmod(0o640)
    (link := tmp_path / "latest.npy").symlink_to(real)
    io.save(link, NOISE)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o640
    assert_same(io.load(real), NOISE)


def test_loaded_arrays_outlive_their_file(tmp_path):
    io.save(path := tmp_path / "x.safetensors", NOISE)
    loaded = io.load(path)
    path.write_bytes(b"")
    assert_same(loaded, NOISE)


def test_mistakes_are_explained(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent/x\.npy"):
        io.save(tmp_path / "absent/x.npy", OLD)
    with pytest.raises(ValueError, match=r"x\.foo.*\.safetensors"):
        io.save(tmp_path / "x.foo", OLD)
    with pytest.raises(TypeError, match=r"dict.*one array"):
        io.save(tmp_path / "x.npy", {"a": OLD})
    with pytest.raises(TypeError, match="path or a binary file, got ndarray"):
        io.save(OLD, tmp_path / "x.npy")
    assert not list(tmp_path.iterdir())
