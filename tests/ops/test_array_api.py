"""The namespace against the standard's reference implementation, and against a consumer."""

import functools
import inspect

import jax
import numpy as np
import pytest

import jnd
from tests.ops.samples import assert_same


@pytest.mark.parametrize("part", ["", "linalg", "fft"])
def test_every_name_and_keyword_of_the_standard(part):
    strict = pytest.importorskip("array_api_strict")
    assert jnd.__array_api_version__ == strict.__array_api_version__
    ours, theirs = (getattr(xp, part) if part else xp for xp in (jnd, strict))
    for name in theirs.__all__:
        if "strict" in name.lower() or name in ("Device", "__version__"):
            continue
        assert name in ours.__all__
        if inspect.isfunction(getattr(theirs, name)):
            offered = inspect.signature(getattr(ours, name)).parameters
            for p in inspect.signature(getattr(theirs, name)).parameters.values():
                if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
                    assert offered[p.name].kind != p.POSITIONAL_ONLY, (name, p)
                    if isinstance(p.default, int | float | str | None):
                        assert offered[p.name].default == p.default, (name, p)


def test_inspection():
    x = jnd.zeros(2)
    assert x.__array_namespace__() is x.__array_namespace__(api_version="2025.12") is jnd
    with pytest.raises(ValueError, match="api_version='1999'"):
        x.__array_namespace__(api_version="1999")
    info = jnd.__array_namespace_info__()
    assert info.default_device() == x.device in info.devices()
    assert info.default_dtypes()["real floating"] == jnd.float32
    assert set(info.dtypes(kind="signed integer")) == {"int8", "int16", "int32"}
    assert jnd.result_type(x, jnd.int8, 1.0) == jnd.float32
    assert jnd.finfo(x).eps == np.finfo(np.float32).eps
    assert jnd.iinfo(jnd.int8).max == 127
    assert jnd.isdtype(jnd.bfloat16, "real floating")
    assert jnd.can_cast(jnd.int8, jnd.int16)
    assert not jnd.can_cast(x, jnd.int32)
    assert jnd.broadcast_shapes((2, 1), (3,)) == (2, 3)
    assert jnd.broadcast_shapes() == ()


def calls(name, x, xp):
    """The ways to call a function of the standard with the square matrix `x`, or its parts."""
    index = xp.asarray([1, 0])
    special = {
        "searchsorted": (x[0, :], x),
        "take": (x[0, :], index),
        "take_along_axis": (x[0, :], index),
        "where": (x == x, x, x),
        "arange": (3,),
        "linspace": (0, 1, 3),
        "eye": (2,),
        "meshgrid": (x[0, :],),
        "full": (2, 7),
    }
    return [special[name]] if name in special else [(x,), (x[0, :],), (x, x), (x, 2), ([x, x],)]


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "int32", "uint32", "int64", "float32", "float64"]
)
def test_dtypes_with_64_bit_types_on(dtype):
    strict = pytest.importorskip("array_api_strict")
    values, differing, compared = np.array([[2, 1], [1, 3]], dtype), [], 0
    for part in ("", "linalg", "fft"):
        ours, theirs = (getattr(xp, part) if part else xp for xp in (jnd, strict))
        for name in filter(lambda name: "strict" not in name.lower(), theirs.__all__):
            with jax.enable_x64(), np.errstate(all="ignore"):
                both = (calls(name, xp.asarray(values), xp) for xp in (jnd, strict))
                for mine, its in zip(*both, strict=True):
                    try:
                        wanted = jax.tree.leaves(getattr(theirs, name)(*its))
                        wanted = [np.from_dlpack(y).dtype for y in wanted]
                    except Exception:
                        continue  # The standard does not define this call.
                    call = functools.partial(getattr(ours, name), *mine)
                    sized = name.startswith(("unique", "nonzero", "from_dlpack", "repeat"))
                    got = jax.tree.leaves(call() if sized else jax.eval_shape(call))
                    compared += 1
                    if [y.dtype for y in got] != wanted:
                        differing.append((name, [y.dtype for y in got], wanted))
                    break
    assert compared > 30 and differing == []


def test_large_integers_with_64_bit_types_on():
    with jax.enable_x64():
        x = jnd.asarray([2**31 - 1, 2**31 - 1], dtype=jnd.int32)
        assert jnd.sum(x).item() == jnd.cumulative_sum(x)[-1].item() == 2**32 - 2
        assert (jnd.asarray(2**40) * 2**20 + 2**40).item() == 2**60 + 2**40
        assert (jnd.asarray([2**63], dtype=jnd.uint64) + 2**62).tolist() == [2**63 + 2**62]
        assert (x + jnd.asarray(1, dtype=jnd.uint32)).tolist() == [2**31, 2**31]
        assert jnd.random.randint(jnd.random.key(0), (), 2**40, 2**40 + 1, jnd.int64) == 2**40
        with pytest.raises(IndexError):
            x[jnd.asarray(2**32)]


@pytest.mark.parametrize("module", ["einops", "einops.array_api"])
def test_einops(module):
    einops = pytest.importorskip(module)

    def run(x):
        packed, shapes = einops.pack([x, x[:, 0]], "a * c")
        return (
            einops.rearrange(x, "a b (c d) -> (d a) b c", d=2),
            einops.reduce(x, "a b c -> c a", "max"),
            einops.repeat(x, "a b c -> a (b n) c", n=2),
            *einops.unpack(packed, shapes, "a * c"),
        )

    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    for ours, theirs in zip(jax.jit(run)(jnd.array(x)), run(x), strict=True):
        assert_same(ours, theirs)
