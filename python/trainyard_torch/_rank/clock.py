"""Simulated time inside a rank: `spend`, and `time.sleep`."""

import functools
import math
import threading
import time
from collections.abc import Callable

from .._errors import InvalidInput
from .._frames import Owner, owner_of_caller
from . import pacing, scheduler
from .patching import Replacement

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


def sleep(seconds: float, /) -> None:
    rank = scheduler.active
    if not rank or not 0 <= seconds < math.inf or not _is_simulated(rank, owner_of_caller()):
        return _real_sleep(seconds)
    from . import work

    pacing.wait_for_children(seconds)
    rank.sleep(float(seconds))
    work.complete_finished_futures()


def _is_simulated(rank: scheduler.Scheduler, caller: Owner) -> bool:
    """The standard library sleeps for real things, such as a subprocess. So does a daemon thread
    that makes no calls, such as a monitor, whose endless sleeps would hide every deadlock."""
    if not rank.is_own_process() or caller == Owner.PYTHON:
        return False
    return not threading.current_thread().daemon or rank.knows_this_thread()


def advanced(unit: Callable[[float], float]) -> Replacement:
    """Adds simulated time to a clock. `unit` converts seconds to what that clock counts."""

    def replace(clock: Callable[[], float]) -> Callable[[], float]:
        @functools.wraps(clock)
        def read() -> float:
            return clock() + unit(scheduler.active.clock if scheduler.active else 0.0)

        return staticmethod(read)

    return replace
