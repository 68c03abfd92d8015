import os
import shutil

import jax
import pytest

from jnd._kernels import dispatch, native

# Part of jit's cache key, since an op settles whether it is large enough when it is first traced.
_form = jax.make_user_context(None)


@pytest.fixture(params=["native", "portable", "plain"])
def form(request, monkeypatch):
    """Makes each program that is lowered during the test use one form of the kernels."""
    if request.param != "plain" and jax.default_backend() != "cpu":
        pytest.skip("only a CPU has this form")
    if request.param == "native":
        monkeypatch.delenv("JND_NATIVE", raising=False)
        monkeypatch.setattr(native, "LEAST_WORK", 0)
        if os.name != "posix" or not shutil.which(native.build._compiler()[0]):
            pytest.skip("there is no C++ compiler, or the system is Windows")
        assert native.build.load(), "the C++ does not build: `make lint` shows why"
    elif request.param == "portable":
        monkeypatch.setenv("JND_NATIVE", "0")
    else:
        monkeypatch.setattr(dispatch, "_on_cpu", lambda _, kernel, xs: kernel.plain(*xs))
    with _form(request.param):
        yield request.param
