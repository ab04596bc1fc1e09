"""Simulated time inside a rank: `spend`, `time.sleep` and the clocks."""

import functools
import math
import sys
import threading
import time
from collections.abc import Callable

from .._errors import InvalidInput
from .._frames import Owner, owner_of_caller
from . import pacing, scheduler
from .patching import Replacement
from .timeline import host

_real_sleep = time.sleep
_real_clock = time.monotonic

_LONG_STRETCH = 1.0
# Two readings always differ, as programs divide by their difference.
_TICK = 1e-6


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
    """Has a clock show simulated time. `unit` converts seconds to what that clock counts."""

    def replace(clock: Callable[[], float]) -> Callable[[], float]:
        _face.clocks.append(clock)

        @functools.wraps(clock)
        def read() -> float:
            rank = scheduler.active
            if not rank:
                return clock()
            if rank.setup.is_exploring:
                # Every deadline of the program would pass in the time of a hostile schedule.
                return clock() + unit(rank.slept)
            # The package imports this file, and PyTorch only when it is needed.
            if not sys.modules["torch"].cuda.is_initialized() or not rank.is_own_process():
                return clock() + unit(host.time)
            return _face.read(clock, unit, rank.turns + host.kernels)

        return staticmethod(read)

    return replace


class _Face:
    """Once a rank uses a GPU, real time is left out, so that its own timings are the GPU's.

    It counts again in a long stretch without a kernel or a call, or a loop that waits for something
    real would never see its deadline.
    """

    def __init__(self) -> None:
        self.clocks: list[Callable[[], float]] = []
        self._stopped: dict[Callable[[], float], float] = {}
        self._added = 0.0
        self._activity = 0
        # The real time at which the present stretch began, and how much of it has been added.
        self._quiet_since = 0.0
        self._counted = 0.0

    def read(
        self, clock: Callable[[], float], unit: Callable[[float], float], activity: int
    ) -> float:
        self._stopped = self._stopped or {each: each() for each in self.clocks}
        now = _real_clock()
        if activity != self._activity:
            self._activity = activity
            self._quiet_since = now
            self._counted = 0.0
        elif (quiet := now - self._quiet_since) > _LONG_STRETCH:
            self._added += quiet - self._counted
            self._counted = quiet
        self._added += _TICK
        return self._stopped[clock] + unit(host.time + self._added)


_face = _Face()
