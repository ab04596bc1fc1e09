"""Makes a forked process start and end as a new interpreter would."""

import atexit
import gc
import io
import logging
import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import threading
import warnings
import weakref
from typing import Any

# The whole path of a socket has at most 107 bytes.
_LONGEST_FOLDER_FOR_SOCKETS = 85


def forget_parent() -> None:
    """Drops the caller's clean-ups, children and captures, which are not this process's."""
    atexit._clear()
    # The standard library has no public way to do any of this.
    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):
        finalizer.atexit = False
    finalize._registered_with_atexit = False
    vars(multiprocessing.process)["_children"] = set()
    vars(multiprocessing.util)["_finalizer_registry"].clear()
    vars(multiprocessing.current_process())["_config"]["daemon"] = False
    atexit.register(vars(multiprocessing.util)["_exit_function"])
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    # pytest collects warnings and log records in lists, which nobody would read here.
    warnings.showwarning = _show_warning
    for handler in logging.root.handlers[:]:
        if type(handler).__module__.startswith("_pytest"):
            logging.root.removeHandler(handler)


def _show_warning(
    message: Any, category: Any, filename: str, lineno: int, file: Any = None, line: Any = None
) -> None:
    (file or sys.stderr).write(warnings.formatwarning(message, category, filename, lineno, line))


def open_standard_streams() -> None:
    sys.stdin = open(os.devnull)
    options: Any = dict(buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)
    sys.stdout, sys.stderr = open(1, "w", **options), open(2, "w", **options)


def keep_temporary_files_in(folder: str) -> None:
    """The workers of a `DataLoader` make sockets, and leave them behind when they are killed."""
    if len(os.fsencode(folder)) <= _LONGEST_FOLDER_FOR_SOCKETS:
        vars(multiprocessing.current_process())["_config"]["tempdir"] = folder


def wind_down() -> None:
    """Joins threads, runs `atexit` functions, and flushes the files that were left open."""
    vars(threading)["_shutdown"]()
    atexit._run_exitfuncs()
    # The caller's objects are frozen, and so are not listed.
    for thing in gc.get_objects():
        if type(thing) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            try:
                thing.flush()
            except (OSError, ValueError):
                pass  # It is closed.
