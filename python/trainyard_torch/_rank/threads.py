"""Tells when the other threads of this process are all blocked.

A thread that waits for a lock, a queue or another thread cannot tell the scheduler so. The kernel
knows: such a thread is asleep, and is not scheduled although the interpreter is free.
"""

import threading
from time import monotonic, sleep

_INTERVAL = 200e-6


def others_come_to_rest(within: float) -> bool:
    """Waits for that, for at most so many real seconds, and says whether it has happened."""
    if threading.active_count() == 1:
        return True
    deadline = monotonic() + within
    before, interval = _activity(), _INTERVAL
    while monotonic() < deadline:
        sleep(interval)
        after = _activity()
        if after is not None and after == before:
            return True
        before = after
        interval = min(1.5 * interval, 0.005)
    return False


def _activity() -> list[str] | None:
    """How often each other thread has been scheduled, or None if one is not asleep."""
    activity = []
    for thread in threading.enumerate():
        if thread is threading.current_thread():
            continue
        if thread.native_id is None:
            return None
        try:
            with open(f"/proc/self/task/{thread.native_id}/status", "rb") as file:
                lines = file.read().decode(errors="replace").splitlines()
        except (FileNotFoundError, ProcessLookupError):
            continue  # It has ended.
        if any(line.startswith(("State:\tR", "State:\tD")) for line in lines):
            return None
        activity += [line for line in lines if "ctxt_switches" in line]
    return activity
