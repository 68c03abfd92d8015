import platform
import subprocess
import sys

import pytest

import jnd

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


def test_nothing_happens_without_glibc(monkeypatch):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("", ""))
    assert jnd.tune_cpu() is False
