"""Queues a rank's calls, and hands over to the simulator when the rank has to wait."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .. import _frames
from .._channel import Channel
from .._protocol import IDLE_VERBS, Call, Fetch, Setup, Turn, Wait
from . import threads
from .shared_memory import SharedMemory

# A poll pauses for this share of the time for which the rank has been idle, within these bounds.
# A long wait then takes few polls, and ends at most a hundredth late.
_PAUSE_SHARE = 0.01
_LEAST_PAUSE = 10e-6
_MOST_PAUSE = 1.0

# PyTorch's default timeouts are this long or longer. A deadlock is reported in place of them.
_ENDLESS_TIMEOUT = 300.0

# A hostile schedule can be a million times slower than a plain one. Timeouts are lengthened by
# this much under it, so that they pass only when nothing else can happen.
_HOSTILE_PATIENCE = 1e7

# The real seconds that other threads get to come to rest: at first, and once they have failed to.
_SETTLING_TIME = 1.0
_SETTLING_TIME_AGAIN = 0.02


class Operands(NamedTuple):
    """What a call sends."""

    # The bytes of each part.
    sizes: Sequence[int]
    # It writes all parts, in a row.
    write: Callable[[memoryview], None]


class Pending:
    """A call that has been made, and its reply once that has come."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.is_finished = False
        self.sender: int | None = None
        self.received_bytes = 0


class Scheduler:
    """One for each rank. Any thread of the rank may use it.

    Of the threads that wait, one is the leader. It lets the other threads come to rest, as they
    may have calls to make, and then hands over for all of them.
    """

    def __init__(self, setup: Setup, host: Channel, memory: SharedMemory) -> None:
        self.rank = setup.rank
        self.size = setup.size
        # The simulated seconds that the rank's clocks show on top of real time. Under a hostile
        # schedule only its own sleeps count, as every deadline of the program would pass.
        self.clock = 0.0 if setup.is_exploring else setup.now
        self._setup = setup
        self._host = host
        self._memory = memory
        self._pid = os.getpid()
        # It is held during a hand-over, so no thread makes a call while the rank is not running.
        self._lock = threading.Condition()
        self._has_leader = False
        self._settling_time = _SETTLING_TIME
        self._last_id = 0
        self._idle_time = 0.0
        self._queued: list[Call] = []
        self._cancelled: list[int] = []
        self._unfinished: dict[int, Pending] = {}
        self._waits: dict[int, Wait] = {}
        self._callers = threading.local()

    def is_own_process(self) -> bool:
        return os.getpid() == self._pid

    def knows_this_thread(self) -> bool:
        return hasattr(self._callers, "has_called")

    def is_left_alone(self) -> bool:
        """Whether no thread is waiting for a call."""
        return not self._waits

    def start(
        self, verb: str, name: str, operands: Operands | None = None, **fields: Any
    ) -> Pending:
        """Makes a call. The simulator hears of it at the next hand-over, at the same instant."""
        self._refuse_child_process(name)
        self._callers.has_called = True
        with self._lock:
            if operands:
                fields.update(offset=self._memory.free, sizes=operands.sizes)
                operands.write(self._memory.view(sum(operands.sizes)))
                self._memory.keep(sum(operands.sizes))
            self._last_id += 1
            call = Call(self._last_id, verb, name, origin=_frames.here(), **fields)
            self._queued.append(call)
            pending = self._unfinished[call.id] = Pending(call)
            if call.is_crash_point:
                self._idle_time = 0.0
                if self._setup.stops_at_calls:
                    self._hand_over([])
            return pending

    def land(self, pending: Pending, read: Callable[[memoryview], object]) -> None:
        """Shows `read` what a finished call has received. That can be done only once."""
        with self._lock:
            received = self._memory.view(pending.received_bytes)
            if received:
                self.ask(Fetch(pending.call.id, self._memory.free))
            read(received)

    def cancel(self, pending: Pending) -> None:
        with self._lock:
            if self._unfinished.pop(pending.call.id, None):
                self._cancelled.append(pending.call.id)

    def abandon(self, pending: Pending) -> None:
        """Lets the rank return although this call is unfinished."""
        pending.call = pending.call._replace(verb="abandoned")

    def wait(self, any_of: Sequence[Pending], timeout: float | None = None) -> bool:
        """Says whether one of the calls finished within the simulated `timeout`."""
        if timeout is None or timeout >= _ENDLESS_TIMEOUT:
            self._block(any_of)
            return True
        patience = _HOSTILE_PATIENCE if self._setup.is_exploring else 0.0
        return self._wait_at_most(any_of, "sleep", "timeout", max(timeout, 0.0) + patience)

    def poll(self, any_of: Sequence[Pending] = ()) -> bool:
        """Lets a moment pass, so that a loop of polls ends. Says whether a call has finished."""
        return self._wait_at_most(any_of, "poll", "poll", self._next_pause(_LEAST_PAUSE))

    def sleep(self, seconds: float) -> None:
        until = self.clock + seconds
        # Under a hostile schedule, polling with a fixed sleep would take millions of turns.
        if self._setup.is_exploring or seconds < _LEAST_PAUSE:
            seconds = max(seconds, self._next_pause(_LEAST_PAUSE))
        self._block([self.start("sleep", "time.sleep", seconds=seconds)])
        self.clock = max(self.clock, until)

    def ask(self, request: object) -> Any:
        """Sends a message to the host, and blocks for the answer."""
        self._refuse_child_process("torch.distributed")
        with self._lock:
            self._host.send(request)
            try:
                return self._host.receive()
            except EOFError:
                os._exit(1)

    def tell(self, last_message: object) -> None:
        """The lock stays taken, so that no thread says anything more."""
        self._lock.acquire()
        self._host.send(last_message)

    def finish_calls(self) -> None:
        """Waits for the calls that other ranks depend on, before the rank returns."""
        for pending in list(self._unfinished.values()):
            if pending.call.verb not in (*IDLE_VERBS, "recv", "store", "abandoned"):
                self._block([pending])

    def _next_pause(self, least: float) -> float:
        pause = max(least, self._idle_time * _PAUSE_SHARE)
        pause = min(pause, _HOSTILE_PATIENCE / 1000 if self._setup.is_exploring else _MOST_PAUSE)
        self._idle_time += pause
        return pause

    def _wait_at_most(self, any_of: Sequence[Pending], verb: str, name: str, time: float) -> bool:
        if not _any_finished(any_of):
            timer = self.start(verb, name, seconds=time)
            self._block([*any_of, timer])
            self.cancel(timer)
        return _any_finished(any_of)

    def _block(self, any_of: Sequence[Pending]) -> None:
        if _any_finished(any_of):
            return
        self._refuse_child_process("wait")
        with self._lock:
            wait = Wait({each.call.id: each.call.verb for each in any_of}, _frames.here())
            self._waits[threading.get_ident()] = wait
            try:
                while not _any_finished(any_of):
                    if self._has_leader:
                        self._lock.wait()
                    else:
                        self._lead()
            finally:
                del self._waits[threading.get_ident()]

    def _lead(self) -> None:
        self._has_leader = True
        try:
            self._lock.release()
            try:
                are_at_rest = threads.others_come_to_rest(within=self._settling_time)
            finally:
                self._lock.acquire()
            self._settling_time = _SETTLING_TIME if are_at_rest else _SETTLING_TIME_AGAIN
            waits = list(self._waits.values())
            if are_at_rest:
                self._hand_over(waits)
            else:
                # A busy thread may yet make the call that ends the wait, so this is no deadlock.
                timer = self.start("sleep", "busy thread", seconds=self._next_pause(1e-3))
                self._hand_over([*waits, Wait({timer.call.id: "sleep"}, timer.call.origin)])
                self.cancel(timer)
        finally:
            self._has_leader = False
            self._lock.notify_all()

    def _hand_over(self, waits: list[Wait]) -> None:
        if any(call not in self._unfinished for wait in waits for call in wait.calls):
            return  # A thread has its reply, and has not yet woken up to it.
        flush_output()
        turn = Turn(self._queued, self._cancelled, waits)
        self._queued = []
        self._cancelled = []
        now, replies = self.ask(turn)
        self._memory.free = 0
        if not self._setup.is_exploring:
            self.clock = now
        for call, sender, received_bytes in replies:
            if pending := self._unfinished.pop(call, None):
                pending.is_finished = True
                pending.sender = sender
                pending.received_bytes = received_bytes
                if pending.call.verb not in IDLE_VERBS:
                    self._idle_time = 0.0

    def _refuse_child_process(self, what: str) -> None:
        if not self.is_own_process():
            raise RuntimeError(
                f"trainyard does not support {what} in a process that a rank has started"
            )


def _any_finished(calls: Sequence[Pending]) -> bool:
    return any(pending.is_finished for pending in calls)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        try:
            if stream:
                stream.flush()
        except (AttributeError, OSError, ValueError):
            pass  # The program has closed or replaced it.


# The scheduler of this process, if it is a rank.
active: Scheduler | None = None


def current() -> Scheduler:
    if active is None:
        raise RuntimeError("this process is not a rank of a simulated cluster")
    return active
