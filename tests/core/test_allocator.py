import mmap
import platform
import subprocess
import sys
from pathlib import Path

import pytest

import jnd
from jnd._core.programs import Program

# It prints how many bytes of a large freed block the process still holds.
PROGRAM = """
import mmap, sys
import jnd

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE

if sys.argv[1] == "tuned":
    assert jnd.tune_cpu()
before = resident()
block = b"x" * (64 << 20)
del block
print(resident() - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc's allocator")
def test_pages_are_kept_only_on_request():
    def resident_after_freeing(setting):
        command = [sys.executable, "-c", PROGRAM, setting]
        return int(subprocess.run(command, capture_output=True, check=True).stdout)

    assert resident_after_freeing("tuned") > 48 << 20 > resident_after_freeing("default")


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="trims glibc's heap")
def test_holes_in_the_heap_are_handed_back_before_a_large_program():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    weights = jnd.zeros(1 << 24).data.block_until_ready()
    # Every hundredth block stays, and keeps the heap from shrinking.
    kept = [b"x" * (50_000 + i) for i in range(2000)][::100]
    before = resident()
    Program(lambda x: x[0])(weights)
    assert kept and before - resident() > 48 << 20


def test_nothing_happens_without_glibc(monkeypatch):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("", ""))
    assert jnd.tune_cpu() is False
