"""The versions, the devices and the native library, and what is wrong with them."""

import collections
import glob
import os
import platform
import re
import subprocess
from importlib import metadata
from typing import Any

import jax

import jnd
from jnd._kernels.native import build

_LIBRARIES = ("jax", "jaxlib", "numpy", "flax", "optax", "orbax-checkpoint", "torch", "libtpu")
_PLUGIN = re.compile(r"jax-(cuda|rocm)(\d+)-(plugin|pjrt)")
_SETTINGS = re.compile(r"(JAX|JND|XLA)_\w+|CUDA_VISIBLE_DEVICES|NVIDIA_TF32_OVERRIDE")


def describe() -> tuple[dict[str, str], list[str]]:
    """The facts by their titles, and a sentence for each problem with its remedy."""
    installed = _installed()
    plugins = sorted(filter(_PLUGIN.fullmatch, installed))
    facts = {
        "jnd": jnd.__version__,
        "python": f"{platform.python_version()}, {platform.platform()}",
    }
    facts |= {name: installed[name] for name in (*_LIBRARIES, *plugins) if name in installed}
    if settings := [f"{k}={v}" for k, v in sorted(os.environ.items()) if _SETTINGS.fullmatch(k)]:
        facts["settings"] = " ".join(settings)
    problems = _plugin_problems(plugins, installed)
    try:
        devices = jax.devices()
    except Exception as error:  # A broken plugin raises whatever it likes.
        asked = os.environ.get("JAX_PLATFORMS")
        advice = f". Unset JAX_PLATFORMS, or install JAX's plugin for {asked}" if asked else ""
        problems.append(f"JAX could not start: {str(error) or 'it found no device'}{advice}")
        return facts | {"devices": "none"}, problems
    kinds = collections.Counter(map(_device_name, devices))
    facts["devices"] = "; ".join(f"{count} x {kind}" for kind, count in kinds.items())
    on_cpu = devices[0].platform == "cpu"
    facts["native library"] = _native_state() if on_cpu else "not used: it is for the CPU"
    if on_cpu and not problems and _has_unused_gpu():
        problems.append(_idle_gpu_advice(plugins))
    return facts, problems


def _installed() -> dict[str, str]:
    """Each package's version. Of two on the path, the first is the one that is imported."""
    found: dict[str, str] = {}
    for package in metadata.distributions():
        if name := package.name:
            found.setdefault(re.sub(r"[-_.]+", "-", name).lower(), package.version)
    return found


def _plugin_problems(plugins: list[str], installed: dict[str, str]) -> list[str]:
    jaxlib = _release(installed.get("jaxlib", jax.__version__))
    # jaxlib takes a CUDA plugin only of its own version. ROCm's are released on their own schedule.
    families = sorted({name.split("-")[1] for name in plugins if "cuda" in name})
    problems = []
    for family in families:
        versions = {n: installed.get(n) for n in (f"jax-{family}-plugin", f"jax-{family}-pjrt")}
        wrong = [
            f"{name} is {version or 'missing'}"
            for name, version in versions.items()
            if version is None or _release(version) != jaxlib
        ]
        if wrong:
            problems.append(
                f"the CUDA plugin does not match jaxlib {jaxlib}: {' and '.join(wrong)}. "
                f'Run `pip install "jax[{family}]=={jaxlib}"`, and start Python again'
            )
    if len(families) > 1:
        problems.append(
            f"the plugins for {' and '.join(families)} are both installed, and JAX can use only "
            f"one. Remove one, as with `pip uninstall jax-{families[0]}-plugin "
            f"jax-{families[0]}-pjrt`"
        )
    return problems


def _release(version: str) -> str:
    """The leading numbers, which are all that jaxlib compares."""
    return re.split(r"\.?[^\d.]", version)[0]


def _device_name(device: Any) -> str:
    details = [device.platform] if device.platform != device.device_kind else []
    if capability := getattr(device, "compute_capability", None):
        details.append(f"compute capability {capability}")
    return str(device.device_kind) + (f" ({', '.join(details)})" if details else "")


def _native_state() -> str:
    if not build.is_wanted():
        return "turned off by JND_NATIVE=0"
    try:
        library = build.built()
    except (OSError, subprocess.CalledProcessError) as error:
        cause = (getattr(error, "stderr", None) or str(error)).strip()
        return (
            "not built, so the CPU is slower. It needs a C++17 compiler and a writable cache "
            f"folder. The cause: {cause:.300}"
        )
    return f"loaded from {library}" if build.load() else f"built as {library}, but does not load"


def _has_unused_gpu() -> bool:
    """Whether there is an NVIDIA GPU that the user has not asked JAX to leave alone."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    chosen = jax.config.jax_platforms == "cpu"  # type: ignore[attr-defined]
    return not (hidden or chosen) and bool(glob.glob("/dev/nvidia[0-9]*"))


def _idle_gpu_advice(plugins: list[str]) -> str:
    start = "this machine has an NVIDIA GPU, but JAX uses the CPU"
    if any("cuda" in name for name in plugins):
        return (
            f"{start}, since its CUDA plugin did not start. Check that `nvidia-smi` shows a CUDA "
            "version no older than the plugin's, and that LD_LIBRARY_PATH names no other CUDA"
        )
    return (
        f'{start}. Run `pip install "jax[cuda13]"`, or "jax[cuda12]" if `nvidia-smi` shows CUDA 12'
    )
