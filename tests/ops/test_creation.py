import jax
import numpy as np
import pytest

import jnd
from tests.ops.samples import assert_same, awkward

DTYPES = "bool int8 int16 int32 uint8 uint16 uint32 bfloat16 float16 float32 complex64"


@pytest.mark.parametrize(
    ("name", "args"),
    [
        *(
            ("array", (value,))
            for value in (1.5, True, 2j, [[1, 2]], [], range(3), np.ones(2, ">f8"))
        ),
        ("array", ([2**40], "float32")),
        ("array", ([1.9, -1.9], "int8")),
        ("array", ([jnd.ones(2), np.zeros(2)],)),
        ("zeros", ((2, 0),)),
        ("ones", (3, int)),
        ("full", ((2,), 7)),
        ("full", ((2, 2), [1.5, 2])),
        ("full_like", (np.uint8([1]), 255)),
        ("ones_like", (np.int8([1]),)),
        ("eye", (2, 3, 1)),
        ("arange", (5,)),
        ("arange", (5, -3, -2)),
        ("arange", (0, 1, 0.1)),
        ("linspace", (0, 1, 7)),
    ],
    ids=str,
)
def test_against_numpy(name, args):
    x = getattr(jnd, name)(*args)
    assert_same(x, getattr(np, name)(*args))
    assert not x.data.weak_type


def test_an_array_does_not_share_the_callers_memory():
    for make in (jnd.array, jnd.asarray, jnd.NDArray):
        # Aligned, so that XLA could take it as it is.
        memory = np.zeros(4096 + 16, np.float32)
        source = memory[-memory.ctypes.data % 64 // 4 :][:4096]
        x = make(source).block_until_ready()
        source[0] = 1
        assert x[0].item() == 0, make


@pytest.mark.parametrize(
    "make",
    [
        lambda: jnd.array(2**31),
        lambda: jnd.array([1e300]),
        lambda: jnd.array([2**33], int),
        lambda: jnd.add(np.int64([2**33 + 5]), 1),
        lambda: jnd.arange(3) + 2**31,
        lambda: jnd.full(2, 2**40),
        lambda: jnd.arange(2**31 - 1, 2**31 + 1),
        lambda: jnd.sum(np.uint64([2**32])),
        lambda: jnd.frombuffer(np.int64(2**40).tobytes(), jnd.int64),
        lambda: jnd.from_dlpack(np.int64([2**40])),
        lambda: jnd.random.key(2**40),
    ],
)
def test_64_bit_values_must_fit(make):
    with pytest.raises(OverflowError, match="jax_enable_x64"):
        make()


@pytest.mark.parametrize("dtype", [jnd.float64, "int64", np.complex128])
def test_64_bit_dtypes_need_x64(dtype):
    x = jnd.ones(2)
    for make in (
        x.astype,
        lambda d: jnd.array([1], d),
        lambda d: jnd.zeros(2, d),
        lambda d: x.sum(dtype=d),
    ):
        with pytest.raises(ValueError, match="jax_enable_x64"):
            make(dtype)


def test_with_x64():
    with jax.enable_x64(True):
        assert (jnd.array([2**40]) + 1).sum().item() == 2**40 + 1
        assert jnd.array(np.float64([0.1])).item() == 0.1
        assert jnd.zeros(2, jnd.float64).dtype == jnd.float64
        assert jnd.zeros(1).dtype == jnd.array([1e300]).dtype == jnd.float64


def test_casts_follow_numpy():
    x = np.float32([-1.5, 0.5, 300])
    assert_same(jnd.array(x).astype(jnd.uint8), x.astype(np.int32).astype(np.uint8))
    assert_same(jnd.array(x).astype(bool), x.astype(bool))


@pytest.mark.parametrize("dtype", DTYPES.split())
def test_bytes_out_and_in(dtype):
    values = awkward((2, 3), "uint8").astype(getattr(jnd, dtype))
    x = jnd.array(values)
    assert (x.tobytes(), x.nbytes, x.itemsize) == (values.tobytes(), values.nbytes, values.itemsize)
    assert jnd.frombuffer(x.tobytes(), dtype, (2, 3)).tolist() == values.tolist()


def test_exchange():
    x = jnd.iota((2, 3))
    address = x.data.unsafe_buffer_pointer()
    assert np.asarray(x).ctypes.data == np.from_dlpack(x).ctypes.data == address
    assert jnd.from_dlpack(x).data.unsafe_buffer_pointer() == address
    assert jnd.copy(x).data.unsafe_buffer_pointer() != address
    for values in (np.arange(6).reshape(2, 3).T, np.float32([1, 2, 3])[::2], np.asarray(x)):
        assert_same(jnd.from_dlpack(values), values)
