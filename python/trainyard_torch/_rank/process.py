"""Makes a forked process start and end as a new interpreter would."""

import gc
import io
import logging
import os
import signal
import sys
import warnings
from typing import Any

from .patches import processes as patches

# The whole path of a socket has at most 107 bytes.
_LONGEST_FOLDER_FOR_SOCKETS = 85


def forget_parent() -> None:
    """Drops the caller's clean-ups, children and captures, which are not this process's."""
    patches.forget_exit_functions()
    patches.configure_multiprocessing(daemon=False)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    # pytest collects log records in a list, which nobody would read here.
    for handler in logging.root.handlers[:]:
        if type(handler).__module__.partition(".")[0].endswith("pytest"):
            logging.root.removeHandler(handler)


def show_warning(
    message: Any, category: Any, filename: str, lineno: int, file: Any = None, line: Any = None
) -> None:
    (file or sys.stderr).write(warnings.formatwarning(message, category, filename, lineno, line))


def open_standard_streams() -> None:
    sys.stdin = open(os.devnull)
    options: Any = dict(buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)
    sys.stdout = open(1, "w", **options)
    sys.stderr = open(2, "w", **options)


def keep_temporary_files_in(folder: str) -> None:
    """The workers of a `DataLoader` make sockets, and leave them behind when they are killed."""
    if len(os.fsencode(folder)) <= _LONGEST_FOLDER_FOR_SOCKETS:
        patches.configure_multiprocessing(tempdir=folder)


def wind_down() -> None:
    """Joins threads, runs `atexit` functions, and flushes the files that were left open."""
    patches.join_threads_and_run_exit_functions()
    # The caller's objects are frozen, and so are not listed.
    for thing in gc.get_objects():
        if type(thing) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            try:
                thing.flush()
            except (OSError, ValueError):
                pass  # The program has closed it.
