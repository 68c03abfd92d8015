"""The namespace against the standard's reference implementation, and against a consumer."""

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


def test_einops():
    einops = pytest.importorskip("einops.array_api")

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
