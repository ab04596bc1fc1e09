"""Notices a job whose ranks keep waking up and never get anywhere.

The simulator sees no deadlock in such a job, as some rank always has a sleep that is about to end.
"""

import collections
import time
from collections.abc import Mapping, Sequence

from .._protocol import TIMER_VERBS, Turn, Wait
from .._settings import Settings

# Any transfer has ended within so many simulated seconds, which so many polls cover.
_LONGEST_TRANSFER = 3600.0
_MOST_POLLS = 5_000
# A rank that has slept less often than this may be on its way to a call.
_LEAST_SLEEPS = 100


class EndlessPolling(Exception):
    """Ranks poll for what nobody is going to do. `src/failure.rs` knows this class by its name."""


class EndlessWaiting(Exception):
    """A timeout has passed in a deadlock. `src/failure.rs` knows this class by its name."""


class EndlessSleeping(Exception):
    """Ranks have only slept or waited for longer than `wall_limit`."""


class Watchdog:
    def __init__(self, settings: Settings, waits: Mapping[int, Sequence[Wait]]) -> None:
        self._wall_limit = settings.wall_limit
        self._waits = waits
        self._last_outage = max((outage.end for outage in settings.outages), default=0.0)
        self._since = time.monotonic()
        self._idle_turns = collections.Counter[int]()
        self._crashed: set[int] = set()

    def note_progress(self) -> None:
        self._since = time.monotonic()
        self._idle_turns.clear()

    def note_turn(self, rank: int, turn: Turn) -> None:
        if any(call.verb not in TIMER_VERBS for call in turn.calls):
            self.note_progress()
        elif all(call.verb != "compute" for call in turn.calls):
            self._idle_turns[rank] += 1

    def note_crash(self, rank: int) -> None:
        self._crashed.add(rank)

    def check(self, rank: int, now: float) -> None:
        """Raises once the job is stuck."""
        if not self._idle_turns[rank] or self._idle_turns[rank] % _LEAST_SLEEPS:
            return
        timers = [
            (call.verb, self._idle_turns[waiter])
            for waiter, waits in self._waits.items()
            if waiter not in self._crashed
            for wait in waits
            for call in wait.calls
            if call.verb in (*TIMER_VERBS, "spend")
        ]
        if not timers:
            return
        # The end of an outage, or the restart after a crash, would end the polling.
        is_help_coming = self._crashed or now < self._last_outage + _LONGEST_TRANSFER
        only_polls = all(verb == "poll" and turns >= _MOST_POLLS for verb, turns in timers)
        if only_polls and not is_help_coming:
            raise EndlessPolling
        if time.monotonic() - self._since > self._wall_limit:
            if all(turns >= _LEAST_SLEEPS for _, turns in timers):
                raise EndlessSleeping
