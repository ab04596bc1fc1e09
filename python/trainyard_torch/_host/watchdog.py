"""Notices a job whose ranks keep waking up and never get anywhere.

The simulator sees no deadlock in such a job, as some rank always has a sleep that is about to end.
"""

import collections
import time

from .._protocol import IDLE_VERBS, Turn
from . import diagnosis
from .ledger import Ledger

# So many polls cover a simulated hour, in which any transfer has ended.
_MOST_POLLS = 5_000
# A rank that has slept less often than this may be on its way to a call.
_LEAST_SLEEPS = 100


class Watchdog:
    def __init__(self, ledger: Ledger, wall_limit: float) -> None:
        self._ledger, self._wall_limit = ledger, wall_limit
        self._since = time.monotonic()
        self._idle_turns = collections.Counter[int]()

    def note_progress(self) -> None:
        self._since = time.monotonic()
        self._idle_turns.clear()

    def note_turn(self, rank: int, turn: Turn) -> None:
        """Raises the diagnosis once the job is stuck."""
        if any(call.verb not in IDLE_VERBS for call in turn.calls):
            return self.note_progress()
        self._idle_turns[rank] += 1
        if self._idle_turns[rank] % _LEAST_SLEEPS:
            return
        timers = [
            (call.verb, self._idle_turns[waiter])
            for waiter, state in enumerate(self._ledger.ranks)
            for call in state.awaited()
            if call.verb in (*IDLE_VERBS, "spend")
        ]
        if timers and all(verb == "poll" and turns >= _MOST_POLLS for verb, turns in timers):
            raise diagnosis.endless_polling(self._ledger)
        if time.monotonic() - self._since > self._wall_limit:
            if timers and all(turns >= _LEAST_SLEEPS for _, turns in timers):
                raise diagnosis.endless_sleeping(self._ledger, self._wall_limit)
