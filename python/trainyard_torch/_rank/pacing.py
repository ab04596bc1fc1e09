"""Keeps a rank's sleeps from outrunning a child process that it may be waiting for.

A child runs in real time, and a simulated sleep takes almost none. A loop that polls for the end of
a second's work would so sleep past any timeout. Idle children, such as the workers of a loader or a
logger's service, must not slow the run, so only those count that are busy or have been polled.
"""

import collections
import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from time import monotonic, sleep
from typing import Any

from .._frames import Owner, owner_of_caller

_INTERVAL = 0.005
# One sleep waits for at most this share of `wall_limit`, as the rank counts as running meanwhile.
_SHARE_FOR_A_SLEEP = 0.25

_wall_limit = 0.0
# The children that the program has polled since its last sleep.
_polled: set[int] = set()
# The real seconds for which each child has been waited for. One that never ends is given up on.
_waited: collections.defaultdict[int, float] = collections.defaultdict(float)


def limit(wall_limit: float) -> None:
    global _wall_limit
    _wall_limit = wall_limit


def noting_polls(poll: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(poll)
    def note(child: Any) -> Any:
        answer = poll(child)
        # A `DataLoader` looks after its workers, and does not wait for their end.
        if owner_of_caller() < Owner.TORCH:
            _polled.add(child.pid)
        return answer

    return note


def wait_for_children(seconds: float) -> None:
    """Lets at most so much real time pass, while a child is worth waiting for."""
    end = monotonic() + min(seconds, _wall_limit * _SHARE_FOR_A_SLEEP)
    while (now := monotonic()) < end and (awaited := _awaited()):
        sleep(min(_INTERVAL, end - now))
        for child in awaited:
            _waited[child] += monotonic() - now
    _polled.clear()


def _awaited() -> list[int]:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return []  # Most ranks have no child, and this is the fastest way to learn that.
    return [
        child
        for child in _children(os.getpid())
        if _waited[child] < _wall_limit
        and (_is_busy(child) or child in _polled and _states(child) - {"Z"})
    ]


def _is_busy(process: int) -> bool:
    return bool(_states(process) & {"R", "D"}) or any(map(_is_busy, _children(process)))


def _children(process: int) -> list[int]:
    return [int(child) for text in _of_threads(process, "children") for child in text.split()]


def _states(process: int) -> set[str]:
    return {text.rpartition(")")[2].split()[0] for text in _of_threads(process, "stat") if text}


def _of_threads(process: int, file: str) -> list[str]:
    texts = []
    # A process or a thread may end at any moment.
    with contextlib.suppress(OSError):
        for thread in Path(f"/proc/{process}/task").iterdir():
            texts.append((thread / file).read_text(errors="replace"))
    return texts
