"""Waits for a process that has ended, and removes what it could not."""

import contextlib
import os


def reap(which: int, options: int = 0) -> tuple[int, int]:
    """`os.waitpid`, which also cleans up after the process, whoever has ended it."""
    pid, status = os.waitpid(which, options)
    if pid:
        remove_openmps_file(pid)
    return pid, status


def remove_openmps_file(pid: int) -> None:
    """LLVM's OpenMP keeps one for each process, and removes it only at an orderly exit."""
    with contextlib.suppress(OSError):
        os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}")
