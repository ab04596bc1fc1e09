"""Lets the timeouts of calls pass in simulated time.

A timer for each wait would hide every deadlock from the simulator. So one is set only when time is
known to get that far: by a sleep, a `spend`, kernels or an outage. Where time gets there otherwise,
as in a slow transfer, the timeout is noticed before any rank runs again.
"""

import math
from collections.abc import Collection, Mapping, Sequence

from .._errors import RankFailed
from .._native import Signal
from .._protocol import KERNELS, LONG_TIMEOUT, Call, Expiry, Turn, Wait
from .._settings import Settings
from . import diagnosis
from .watchdog import EndlessPolling, EndlessWaiting

# The simulator counts nanoseconds, so its time may fall short of a deadline by that much.
_ROUNDING = 1e-8


class Timeouts:
    def __init__(self, settings: Settings, waits: Mapping[int, Sequence[Wait]]) -> None:
        self._slowdowns = dict(settings.stragglers)
        self._outages = settings.outages
        self._waits = waits
        self._has_crash = False
        # The last turn of each rank that has a deadline and is not running.
        self._turns: dict[int, Turn] = {}
        # The signals that have not yet set the timers for those deadlines.
        self._signals: dict[int, tuple[Signal, float]] = {}
        # No deadline is before `_earliest`, and simulated time is going to get to `_horizon`.
        self._earliest = math.inf
        self._horizon = 0.0
        # What all ranks waited for when a rank's deadline came.
        self._scenes: dict[int, Mapping[int, Sequence[Wait]]] = {}
        # The messages of the timeouts that came of a deadlock, each with what to report for it.
        self._deadlocks: dict[str, Exception] = {}

    def note_turn(self, rank: int, turn: Turn, now: float) -> Turn:
        """Gives the turn its alarm."""
        for call in turn.calls:
            if call.verb == "spend":
                self._horizon = max(
                    self._horizon, now + call.seconds * self._slowdowns.get(rank, 1)
                )
            elif call.name in ("time.sleep", KERNELS):
                self._horizon = max(self._horizon, now + call.seconds)
        if turn.deadline and turn.waits:
            time, timeout, _ = turn.deadline
            signal = Signal()
            turn = self._turns[rank] = turn._replace(alarm=(signal, time))
            self._earliest = min(self._earliest, time)
            may_be_caught = timeout.seconds < LONG_TIMEOUT and not timeout.is_fatal
            if may_be_caught or self._is_in_outage(time):
                signal.fire()
            else:
                self._signals[rank] = (signal, time)
        self._set_timers()
        return turn

    def note_crash(self) -> None:
        self._has_crash = True

    def expiry(self, rank: int, now: float, finished: Collection[int]) -> Expiry | None:
        """This comes before a rank runs again. It raises if the timeout ends the rank."""
        self._advance(now)
        self._signals.pop(rank, None)
        turn = self._turns.pop(rank, None)
        scene = self._scenes.pop(rank, None)
        if not turn or not turn.deadline or scene is None:
            return None
        time, timeout, call = turn.deadline
        # A rank is woken at once by a call that it awaits. Any other may have finished long ago.
        if call.id in finished and (call.id not in turn.awaited or now <= time + _ROUNDING):
            return None
        message = diagnosis.timed_out(rank, turn.deadline, scene)
        deadlock = self._deadlock(time, scene)
        if timeout.is_fatal:
            raise deadlock or RankFailed(f"NCCL's watchdog has ended rank {rank}. {message}", rank)
        if deadlock:
            self._deadlocks[message] = deadlock
        return Expiry(call.id, message)

    def deadlock_behind(self, traceback: str) -> Exception | None:
        """What to report in place of an exception, if that is a timeout in a deadlock."""
        return next((self._deadlocks[text] for text in self._deadlocks if text in traceback), None)

    def _advance(self, now: float) -> None:
        self._horizon = max(self._horizon, now)
        self._set_timers()
        if now + _ROUNDING < self._earliest:
            return
        scene = dict(self._waits)
        self._earliest = math.inf
        for rank, turn in self._turns.items():
            assert turn.deadline
            if now + _ROUNDING >= turn.deadline.time:
                self._scenes.setdefault(rank, scene)
            else:
                self._earliest = min(self._earliest, turn.deadline.time)

    def _set_timers(self) -> None:
        if self._horizon + _ROUNDING >= self._earliest:
            for rank, (signal, time) in list(self._signals.items()):
                if self._horizon + _ROUNDING >= time:
                    signal.fire()
                    del self._signals[rank]

    def _is_in_outage(self, time: float) -> bool:
        return any(outage.start <= time < outage.end for outage in self._outages)

    def _deadlock(self, time: float, scene: Mapping[int, Sequence[Wait]]) -> Exception | None:
        """A longer timeout would not have helped if no rank and no transfer was getting on."""
        waits = [wait for of_rank in scene.values() for wait in of_rank]
        calls = [call for wait in waits for call in wait.calls]
        if self._has_crash or self._is_in_outage(time) or any(map(_takes_time, calls)):
            return None
        if any(_is_under_way(other, scene) for other in scene):
            return None
        return EndlessPolling() if any(call.verb == "poll" for call in calls) else EndlessWaiting()


def _takes_time(call: Call) -> bool:
    return call.verb in ("spend", "sleep", "compute") and call.name != "timeout"


def _is_under_way(rank: int, scene: Mapping[int, Sequence[Wait]]) -> bool:
    """Whether the rank waits for a send or a collective that the others have joined."""

    def calls_of(rank: int) -> list[Call]:
        return [call for wait in scene.get(rank, ()) for call in wait.calls if call.verb != "store"]

    for call in calls_of(rank):
        if call.group is None:
            continue
        members = call.group.present
        if call.verb == "send" and call.peer is not None:
            sender = members.index(rank)
            for other in calls_of(members[call.peer]):
                fits = other.verb == "recv" and (other.group, other.tag) == (call.group, call.tag)
                if fits and other.peer in (sender, None):
                    return True
        elif call.number is not None and rank == members[0]:
            same = (call.group, call.number)
            if all(same in [(c.group, c.number) for c in calls_of(each)] for each in members):
                return True
    return False
