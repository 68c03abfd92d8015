"""`jnd doctor`, on installations and devices with faults that the tests plant."""

import itertools

import jax
import jax.numpy as jnp
import jaxlib.version
import pytest

import jnd
from jnd.__main__ import main
from jnd._doctor import cases, comparison, installation

JAXLIB = jaxlib.version.__version__


@pytest.fixture
def doctor(monkeypatch, capsys):
    monkeypatch.setattr(jnd, "tune_cpu", lambda: False)  # It would outlast the test.
    return lambda *options: (main(["doctor", *options]), capsys.readouterr().out)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes packages look installed, and hides the plugins that really are."""

    def install(**versions):
        for name, version in versions.items():
            (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")

    found = installation.metadata.distributions
    others = [package for package in found() if package.name in ("jax", "jaxlib")]
    monkeypatch.setattr(
        installation.metadata, "distributions", lambda: [*found(path=[str(tmp_path)]), *others]
    )
    monkeypatch.setattr(installation, "_has_unused_gpu", lambda: False)
    return install


def test_a_sound_installation(doctor, install):
    install(jax_cuda12_plugin=JAXLIB, jax_cuda12_pjrt=f"{JAXLIB}.post1")
    status, said = doctor()
    assert status == 0 and "problem" not in said
    assert f"jax-cuda12-plugin  {JAXLIB}" in said and "native library" in said
    assert f"{jax.device_count()} x {jax.devices()[0].device_kind}" in said


def test_a_mismatched_plugin_is_named(doctor, install):
    install(jax_cuda12_plugin="0.4.1")
    status, said = doctor()
    assert status == 1 and f'pip install "jax[cuda12]=={JAXLIB}"' in said
    assert "jax-cuda12-plugin is 0.4.1 and jax-cuda12-pjrt is missing" in said
    install(jax_cuda13_plugin=JAXLIB, jax_cuda13_pjrt=JAXLIB)
    assert "cuda12 and cuda13 are both installed" in doctor()[1]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it needs JAX to be on the CPU")
def test_an_idle_gpu_and_a_missing_compiler(doctor, install, monkeypatch):
    monkeypatch.setattr(installation, "_has_unused_gpu", lambda: True)
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.delenv("JND_NATIVE", raising=False)
    status, said = doctor()
    assert status == 1 and "JAX uses the CPU" in said and "jax[cuda13]" in said
    assert "not built" in said and "no-such-compiler" in said


def test_a_jax_that_does_not_start(doctor, install, monkeypatch):
    def refuse():
        raise RuntimeError("no driver")

    monkeypatch.setattr(jax, "devices", refuse)
    status, said = doctor("--check")
    assert status == 1 and "JAX could not start: no driver" in said and "agree" not in said


def crash(x):
    raise RuntimeError("out of memory")


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        (lambda x: x, "2 of 2 agree"),
        (lambda x: x * 1.001, "1e-03, where 1e-04 is allowed"),
        (lambda x: x + (x - jax.lax.stop_gradient(x)), "1e+00, where"),
        (lambda x: x * jnp.nan, "nan, where"),
        (crash, "RuntimeError: out of memory"),
    ],
    ids=["none", "value", "gradient", "nan", "crash"],
)
def test_the_check_finds_a_fault(fault, verdict, doctor, install, monkeypatch):
    faulty = cases.Case(lambda x: jnd.asarray(fault(x) if x.dtype == "float32" else x), [(4,)])
    monkeypatch.setattr(cases, "CASES", {"first": faulty, "next": cases.Case(jnd.sin, [(4,)])})
    plan = comparison._plan
    monkeypatch.setattr(comparison, "_plan", lambda: itertools.islice(plan(), 2))
    status, said = doctor("--check")
    assert verdict in said and "ok     next" in said
    assert status == ("FAILED first" in said) == ("agree" not in verdict)


def test_every_case_can_be_traced():
    for case in cases.CASES.values():
        inputs = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in case.shapes]
        assert jax.eval_shape(case.function, *inputs).dtype == jnp.float32


@pytest.mark.slow
def test_the_whole_check_passes(doctor):
    status, said = doctor("--check")
    assert status == 0 and "ok     fit" in said
