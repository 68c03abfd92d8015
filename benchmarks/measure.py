"""Timing contenders in turns, and measuring their memory."""

import ctypes
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

MB = 2**20


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def timed(f):
    """The seconds that one call takes, and its result."""
    start = time.perf_counter()
    result = f()
    return time.perf_counter() - start, result


def interleaved(forms, rounds=7, seconds=0.3):
    """Each form's median time in each round. Taking turns spreads the machine's moods evenly."""
    times = {name: [] for name in forms}
    for _ in range(rounds):
        for name, f in forms.items():
            # This call is not counted: the last contender's threads are still spinning.
            first, _ = timed(f)
            calls = int(np.clip(seconds / first, 1, 20_000))
            times[name].append(np.median([timed(f)[0] for _ in range(calls)]))
    return {name: np.array(each) for name, each in times.items()}


def ratio(theirs, ours):
    """How many times as fast we are: the median over the rounds, then the least and the most."""
    each = np.asarray(theirs) / np.asarray(ours)
    return f"{np.median(each):.2f}× ({each.min():.2f}–{each.max():.2f})"


def memory(field):
    """A figure of this process from Linux, in bytes."""
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024


def peak_memory(f):
    """How far one call raises the resident host memory, in bytes; NaN without Linux and glibc."""
    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        before = memory("VmRSS")
    except (OSError, AttributeError, TypeError):
        return float("nan")
    f()
    return memory("VmHWM") - before
