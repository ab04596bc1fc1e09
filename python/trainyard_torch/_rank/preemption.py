"""The points at which a search gives a rank SIGTERM.

They lie just after a step, and just before a forward pass of DDP or FSDP or a call of the program's
own. So there is one on each side of any line that looks at a handler's flag.
"""

import signal
import threading

from .. import _frames
from .._protocol import Preempted, Preemption
from . import scheduler
from .patches import backends as patches

# In seconds. A longer timer is rather one that ends a job whose last save takes too long.
_LONGEST_SKIPPED_WAIT = 5

_planned: Preemption | None = None
_points = 0


def plan(preemption: Preemption | None) -> None:
    global _planned
    _planned = preemption


def is_of_interest() -> bool:
    """Whether the points need counting, which costs a look at the stack."""
    return _planned is not None or callable(signal.getsignal(signal.SIGTERM))


def points_since_step() -> int:
    """There are none for a rank that does not handle the signal."""
    return _points if callable(signal.getsignal(signal.SIGTERM)) else 0


def note_step() -> None:
    global _points
    _points = 0


def pass_point() -> None:
    """Python runs handlers only in the main thread, and not while that is inside PyTorch."""
    global _points, _planned
    if threading.current_thread() is not threading.main_thread() or patches.is_in_backward():
        return
    _points += 1
    rank = scheduler.current()
    if _planned and (rank.progress.steps, _points) > _planned and rank.is_own_process():
        _planned = None
        rank.ask(Preempted(_frames.here().frames))
        before = threading.enumerate()
        signal.raise_signal(signal.SIGTERM)
        for thread in threading.enumerate():
            if thread not in before and isinstance(thread, threading.Timer):
                _skip_short_wait(thread)


def _skip_short_wait(timer: threading.Timer) -> None:
    """A handler may set its flag only after a delay, which a test's few steps would not outlast."""
    if 0 < timer.interval <= _LONGEST_SKIPPED_WAIT and not timer.finished.is_set():
        timer.cancel()
        timer.function(*timer.args, **timer.kwargs)
