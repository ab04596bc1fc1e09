"""Simulated time inside a rank: `spend`, and `time.sleep`."""

import functools
import math
import sys
import threading
import time
from collections.abc import Callable

from .._errors import InvalidInput
from .._frames import Owner, owner
from . import scheduler
from .patches import Patches

_real_sleep = time.sleep


def spend(seconds: float) -> None:
    """Declares that computing has taken so long. Outside a simulated rank it does nothing.

    The cluster's `stragglers` and `noise` multiply the time. Asynchronous calls go on meanwhile.
    """
    if not 0 <= seconds < math.inf:
        raise InvalidInput(f"spend was given {seconds}; it must be 0 or more seconds")
    rank = scheduler.active
    if rank and rank.is_own_process():
        rank.wait([rank.start("spend", "spend", seconds=float(seconds))])


def _sleep(seconds: float, /) -> None:
    rank = scheduler.active
    if not rank or not 0 <= seconds < math.inf or not _is_simulated(rank):
        return _real_sleep(seconds)
    from . import work

    rank.sleep(float(seconds))
    work.complete_finished_futures()


def _is_simulated(rank: scheduler.Scheduler) -> bool:
    """The standard library sleeps for real things, such as a subprocess. So does a daemon thread
    that makes no calls, such as a monitor, whose endless sleeps would hide every deadlock."""
    caller = sys._getframe(1).f_back
    if not rank.is_own_process() or caller and owner(caller.f_code.co_filename) == Owner.PYTHON:
        return False
    return not threading.current_thread().daemon or rank.knows_this_thread()


def _advanced(clock: Callable[[], float], unit: Callable[[float], float]) -> Callable[[], float]:
    @functools.wraps(clock)
    def read() -> float:
        return clock() + unit(scheduler.active.clock if scheduler.active else 0.0)

    return staticmethod(read)


def install(patches: Patches) -> None:
    # Like a built-in function, a `staticmethod` does not get `self` when a class holds it.
    patches.replace(time, "sleep", staticmethod(_sleep))
    # A loop that sleeps until a deadline has to see its sleeps on the clock.
    for name in ("time", "monotonic", "perf_counter"):
        patches.replace(time, name, _advanced(getattr(time, name), float))
        in_nanoseconds = _advanced(getattr(time, f"{name}_ns"), lambda time: round(time * 1e9))
        patches.replace(time, f"{name}_ns", in_nanoseconds)
