import gc
import importlib
import os

import jax
import jax.numpy as jnp
import pytest

# Nearly all the suite's time is compilation of tiny programs. Most of that is LLVM's optimising and
# XLA's newer emitters. XLA aborts at a flag that it lacks, so a later JAX keeps its emitters.
_FLAGS = ["--xla_backend_optimization_level=0"]
if jax.__version_info__ < (0, 11):
    _FLAGS += ["--xla_cpu_use_fusion_emitters=false", "--xla_cpu_parallel_codegen_split_count=1"]
os.environ.setdefault("XLA_FLAGS", " ".join(_FLAGS))
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Several processes share a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Tracing makes many small objects, which the collector would otherwise walk again and again.
gc.set_threshold(100_000, 20, 20)


def _rounds_products():
    """Whether float32 products may lose bits by default, as with TF32 and on a TPU."""
    x = jnp.full((2, 2), 1 + 2**-20)
    return jax.default_backend() != "cpu" or (x @ x)[0, 0] == 2


# A CPU keeps the default, since the highest precision would turn off Winograd's convolution.
if _rounds_products():
    jax.config.update("jax_default_matmul_precision", "highest")
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"  # For the processes that tests start.


@pytest.fixture(autouse=True, scope="module")
def _survivors_frozen():
    """What has lived this long is mostly JAX's caches, which later collections need not walk."""
    gc.collect()
    gc.freeze()


def pytest_addoption(parser):
    parser.addoption("--complete", action="store_true", help="fail a test that lacks a package")
    parser.addoption("--keep-programs", metavar="FOLDER", help="for JAX's compiled programs")


def pytest_configure(config):
    if folder := config.getoption("--keep-programs"):
        # Not through the environment, so that a test's own processes have a user's settings.
        jax.config.update("jax_compilation_cache_dir", os.path.abspath(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if config.getoption("--complete"):
        # One with a reason of its own is for a package that the dev extra leaves out.
        skipping = pytest.importorskip
        pytest.importorskip = lambda name, reason=None, **_: (
            skipping(name, reason=reason) if reason else importlib.import_module(name)
        )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        is_compiled = item.nodeid.startswith(("tests/ops/", "tests/kernels/"))
        # Higher derivatives take long to optimise.
        if is_compiled and "transforms" not in item.name:
            item.add_marker("optimized")
