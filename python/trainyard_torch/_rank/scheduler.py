"""Queues a rank's calls, and hands over to the simulator when the rank has to wait."""

import itertools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from .. import _frames
from .._channel import Channel
from .._frames import Origin
from .._observations import Observation, Progress
from .._protocol import (
    KERNELS,
    LONG_TIMEOUT,
    TIMER_VERBS,
    Call,
    Deadline,
    Fetch,
    Report,
    Setup,
    Timeout,
    Turn,
    Wait,
)
from . import threads
from .pending import Lane, Pending
from .shared_memory import SharedMemory
from .timeline import Mark, host

# The audit event of something that only a rank can do, which a library's `except` cannot hide.
NOT_A_RANK = "trainyard.not_a_rank"

# A poll pauses for this share of the time for which the rank has been idle, within these bounds.
# A long wait then takes few polls, and ends at most a hundredth late.
_PAUSE_SHARE = 0.01
_LEAST_PAUSE = 10e-6
_MOST_PAUSE = 1.0

# A hostile schedule can be a million times slower than a plain one. Timeouts are lengthened by
# this much under it, so that they pass only when nothing else can happen.
_HOSTILE_PATIENCE = 1e7

# The simulated seconds that a rank takes to start under such a schedule, unless it is slow.
_STARTING_TIME = 1e-3

# After waiting for its GPU, a rank lets the others catch up if it is further ahead than this.
_MOST_LEAD = 1e-3

# The simulator counts nanoseconds.
_ROUNDING = 1e-9

# The real seconds that other threads get to come to rest: at first, and once they have failed to.
_SETTLING_TIME = 1.0
_SETTLING_TIME_AGAIN = 0.02


class Scheduler:
    """One for each rank. Any thread of the rank may use it.

    Of the threads that wait, one is the leader. It lets the other threads come to rest, as they
    may have calls to make, and then hands over for all of them.
    """

    def __init__(self, setup: Setup, channel: Channel, memory: SharedMemory) -> None:
        self.rank = setup.rank
        self.size = setup.size
        self.setup = setup
        # The simulator's time, and the seconds that the rank has slept.
        self.now = setup.now
        self.slept = 0.0
        self.turns = 0
        self.has_messages = False
        # Whether the rank has been ended after its `steps`.
        self.is_stopped = False
        # Whether it serves a handler of SIGTERM, for which the rank's earlier calls never end.
        self.is_cut_off = False
        # These three go to the host with the next `report`.
        self.progress = Progress()
        self.observations: list[Observation] = []
        self._in_order: list[Call] = []
        # It is told the ids of the sends that are known to have arrived.
        self.on_delivery: Callable[[Sequence[int]], None] = lambda ids: None
        self._host = channel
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
        self._lanes_with_held: dict[Lane, None] = {}
        self._waits: dict[int, tuple[Sequence[Pending], Origin]] = {}
        self._callers = threading.local()

    def is_own_process(self) -> bool:
        return os.getpid() == self._pid

    def knows_this_thread(self) -> bool:
        return hasattr(self._callers, "has_called")

    def is_left_alone(self) -> bool:
        """Whether no thread is waiting for a call."""
        return not self._waits

    def describe(self, verb: str, name: str, **fields: Any) -> Call:
        """A call that comes from where this thread is."""
        self._refuse_child_process(name)
        self._callers.has_called = True
        self.has_messages |= fields.get("title") in ("send", "recv")
        with self._lock:
            self._last_id += 1
            return Call(self._last_id, verb, name, origin=_frames.here(), **fields)

    def start(self, verb: str, name: str, **fields: Any) -> Pending:
        """Makes a call that has no data."""
        return self.submit(Pending(self.describe(verb, name, **fields)))

    def submit(self, pending: Pending, joins_batch: bool = False) -> Pending:
        """The simulator hears of the call at the next hand-over, at the same instant.

        On a lane, that has to wait until the batches before the call's own have finished, and on
        a GPU until the kernels before it have.
        """
        if not pending.ready:
            self.catch_up()
        with self._lock:
            lane = pending.lane
            if lane and pending.call.number is not None:
                self._in_order.append(pending.call)
            if lane and joins_batch and lane.held:
                lane.held[-1].append(pending)
            elif lane and not joins_batch and (pending.ready or lane.held or lane.unfinished()):
                lane.held.append([pending])
                self._lanes_with_held[lane] = None
            else:
                if lane and not joins_batch:
                    lane.running = []
                self._launch(pending)
                if pending.call.is_crash_point and self.setup.stops_at_calls:
                    self._hand_over([])
            return pending

    def start_timeout(self, pending: Pending, timeout: Timeout | None) -> None:
        """Under a hostile schedule every timeout would pass, so there none does."""
        if timeout and not self.setup.is_exploring:
            deadline = Deadline(max(self.now, host.time) + timeout.seconds, timeout, pending.call)
            if not pending.deadline or deadline.time < pending.deadline.time:
                pending.deadline = deadline

    def land(self, pending: Pending) -> None:
        """Puts a finished call's result into its tensors, after the earlier ones of its lane."""
        with self._lock:
            unlanded = pending.lane.unlanded if pending.lane else {}
            earlier = itertools.takewhile(lambda other: other.call.id < pending.call.id, unlanded)
            for each in [*earlier, pending]:
                if each.is_finished and (land := each.land):
                    each.land = None
                    unlanded.pop(each, None)
                    if not each.expiry:
                        received = self._memory.view(each.received_bytes)
                        if received:
                            self.ask(Fetch(each.call.id, self._memory.free))
                        land(received)

    def cancel(self, pending: Pending) -> None:
        with self._lock:
            if self._unfinished.pop(pending.call.id, None):
                self._cancelled.append(pending.call.id)

    def abandon(self, pending: Pending) -> None:
        pending.is_abandoned = True
        pending.deadline = None
        if pending.end:
            pending.end.reach(self.now)

    def wait(self, any_of: Sequence[Pending], timeout: float | None = None) -> bool:
        """Says whether one of the calls finished within the simulated `timeout`, and its own."""
        if timeout is not None and timeout < LONG_TIMEOUT:
            patience = _HOSTILE_PATIENCE if self.setup.is_exploring else 0.0
            self._wait_at_most(any_of, "sleep", "timeout", max(timeout, 0.0) + patience)
        else:
            for pending in any_of:
                self.start_timeout(pending, Timeout(timeout) if timeout else pending.timeout)
            self._block(any_of)
        return any(pending.is_finished and not pending.expiry for pending in any_of)

    def await_on_gpu(self, pending: Pending) -> bool:
        """Waits for a call in place of the GPU, which costs the host no time. Says if it has."""
        if not self.is_cut_off and not pending.is_abandoned:
            self._wait_for([pending], pending.awaited_at)
        return pending.is_finished

    def learn(self, mark: Mark) -> bool:
        """Waits until a mark's time is known, and says whether it is."""
        while mark.time is None and self.await_on_gpu(mark.obstacle()):
            pass
        return mark.time is not None

    def synchronize(self, mark: Mark) -> None:
        """The host waits until its GPU has got to a mark."""
        self.learn(mark)
        host.time = max(host.time, mark.time or 0.0)
        self.catch_up(_MOST_LEAD)

    def catch_up(self, lead: float = 0.0) -> None:
        """Lets the simulator get to the host's time, if that is further ahead than `lead`."""
        if host.time > self.now + lead + _ROUNDING and self.is_own_process():
            origin = _frames.here()
            self._wait_for([self._start_timer(host.time, origin)], origin)

    def poll(self, any_of: Sequence[Pending] = (), name: str = "poll") -> bool:
        """Lets a moment pass, so that a loop of polls ends. Says whether a call has finished."""
        return self._wait_at_most(any_of, "poll", name, self._next_pause(_LEAST_PAUSE))

    def sleep(self, seconds: float) -> None:
        self.slept += seconds
        # Under a hostile schedule, polling with a fixed sleep would take millions of turns.
        if self.setup.is_exploring or seconds < _LEAST_PAUSE:
            seconds = max(seconds, self._next_pause(_LEAST_PAUSE))
        self._block([self.start("sleep", "time.sleep", seconds=seconds)])

    def dawdle(self, name: str, origin: Origin | None = None) -> None:
        """A hostile schedule can only lengthen what takes some time, and so this does."""
        if self.setup.is_exploring:
            call = self.describe("spend", name, seconds=_STARTING_TIME)
            self.wait([self.submit(Pending(call._replace(origin=origin or call.origin)))])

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

    def report(self) -> Report:
        with self._lock:
            report = Report(self.progress, self.observations, self._in_order, host.traced or ())
            host.traced = None if host.traced is None else []
            self.observations = []
            self._in_order = []
            return report

    def finish_calls(self) -> None:
        """Waits for the calls that other ranks depend on, before the rank returns."""
        held = [each for lane in self._lanes_with_held for batch in lane.held for each in batch]
        for pending in [*self._unfinished.values(), *held]:
            is_needed = pending.call.verb not in (*TIMER_VERBS, "recv", "store")
            if (is_needed or pending.awaited_at) and not pending.is_abandoned:
                self._block([pending], pending.awaited_at)

    def _start_timer(self, until: float, origin: Origin) -> Pending:
        with self._lock:
            self._last_id += 1
            seconds = until - self.now
            timer = Pending(Call(self._last_id, "compute", KERNELS, seconds=seconds, origin=origin))
            self._launch(timer)
            return timer

    def _launch(self, pending: Pending) -> None:
        if lane := pending.lane:
            # Results land as late as they may, so only those that this call reads do so now.
            for earlier in list(lane.unlanded):
                if earlier.is_finished and earlier.writes & pending.reads:
                    self.land(earlier)
        if operands := pending.operands:
            pending.operands = None
            pending.call = pending.call._replace(offset=self._memory.free, sizes=operands.sizes)
            operands.write(self._memory.view(sum(operands.sizes)))
            self._memory.keep(sum(operands.sizes))
        if lane:
            lane.running.append(pending)
            if pending.land:
                lane.unlanded[pending] = None
        self._queued.append(pending.call)
        self._unfinished[pending.call.id] = pending
        if pending.call.is_crash_point:
            self._idle_time = 0.0

    def _launch_held(self) -> None:
        for lane in [lane for lane in self._lanes_with_held if self._may_go_on(lane)]:
            lane.gate = None
            batch = lane.held.popleft()
            if not lane.held:
                del self._lanes_with_held[lane]
            lane.running = []
            for pending in batch:
                self._launch(pending)

    def _may_go_on(self, lane: Lane) -> bool:
        """Whether its first held batch may start. If only time has to pass, this sets a timer."""
        if lane.unfinished():
            return False
        if lane.gate:
            return lane.gate.is_finished
        last = lane.held[0][-1]
        time = last.ready.time if last.ready else 0.0
        if time is not None and time > self.now + _ROUNDING:
            lane.gate = self._start_timer(time, last.call.origin)
        return time is not None and not lane.gate

    def _next_pause(self, least: float) -> float:
        pause = max(least, self._idle_time * _PAUSE_SHARE)
        pause = min(pause, _HOSTILE_PATIENCE / 1000 if self.setup.is_exploring else _MOST_PAUSE)
        self._idle_time += pause
        return pause

    def _wait_at_most(self, any_of: Sequence[Pending], verb: str, name: str, time: float) -> bool:
        if not _any_finished(any_of):
            timer = self.start(verb, name, seconds=time)
            self._block([*any_of, timer])
            self.cancel(timer)
        return _any_finished(any_of)

    def _block(self, any_of: Sequence[Pending], origin: Origin | None = None) -> None:
        """The host itself waits."""
        ends = [each.end.time for each in any_of if each.end and each.end.time is not None]
        self._wait_for(any_of, origin)
        # The simulator may have got far past the end of a call on a GPU, ahead of the host.
        host.time = max(host.time, min(ends, default=self.now))

    def _wait_for(self, any_of: Sequence[Pending], origin: Origin | None) -> None:
        if _any_finished(any_of):
            return
        self._refuse_child_process("wait")
        with self._lock:
            self._waits[threading.get_ident()] = (any_of, origin or _frames.here())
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
                pause = self._next_pause(1e-3)
                timer = Pending(self.describe("sleep", "busy thread", seconds=pause))
                self._launch(timer)
                self._hand_over([*waits, ([timer], timer.call.origin)])
                self.cancel(timer)
        finally:
            self._has_leader = False
            self._lock.notify_all()

    def _hand_over(self, waiting: list[tuple[Sequence[Pending], Origin]]) -> None:
        if any(_any_finished(any_of) for any_of, _ in waiting):
            return  # A thread has its reply, and has not yet woken up to it.
        flush_output()
        self._launch_held()
        waits = [self._describe_wait(*each) for each in waiting]
        watched = [each.call.id for lane in self._lanes_with_held for each in lane.unfinished()]
        watched += [lane.gate.call.id for lane in self._lanes_with_held if lane.gate]
        # The rank learns when a call on a GPU has ended only by being woken then.
        watched += [each.call.id for each in self._unfinished.values() if each.end]
        deadlines = [each.deadline for each in self._unfinished.values() if each.deadline]
        deadline = min(deadlines, key=lambda each: each.time, default=None)
        turn = Turn(self._queued, self._cancelled, waits, watched, deadline, self.report())
        self._queued = []
        self._cancelled = []
        self.now, replies, expiry, delivered = self.ask(turn)
        self.turns += 1
        self._memory.free = 0
        if expiry:
            expired = self._unfinished[expiry.call]
            expired.is_finished = True
            expired.expiry = expiry.message
            self.cancel(expired)
            if expired.end:
                expired.end.reach(self.now)
        for call, sender, received_bytes in replies:
            if pending := self._unfinished.pop(call, None):
                self._finish(pending, sender, received_bytes)
        if delivered:
            self.on_delivery(delivered)
        self._launch_held()
        if self._queued and self.setup.stops_at_calls:
            self._hand_over([])

    def _finish(self, pending: Pending, sender: int | None, received_bytes: int) -> None:
        pending.is_finished = True
        pending.sender = sender
        pending.received_bytes = received_bytes
        if pending.call.verb not in TIMER_VERBS:
            self._idle_time = 0.0
        if pending.end:
            pending.end.reach(self.now)
        if pending.awaited_at:
            self.land(pending)

    def _describe_wait(self, any_of: Sequence[Pending], origin: Origin) -> Wait:
        """The simulator has not heard of a held call, so the calls ahead of that stand for it."""
        calls: dict[int, Call] = {}
        held = None
        for pending in any_of:
            ahead = self._ahead_of(pending)
            if pending is any_of[0] and ahead != [pending]:
                held = pending.call
            calls.update((each.call.id, each.call) for each in ahead)
        return Wait(list(calls.values()), origin, held)

    def _ahead_of(self, pending: Pending) -> list[Pending]:
        while pending.call.id not in self._unfinished and (lane := pending.lane):
            if ahead := lane.unfinished() or ([lane.gate] if lane.gate else []):
                return ahead
            ready = lane.held[0][-1].ready
            assert ready
            pending = ready.obstacle()
        return [pending]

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
        sys.audit(NOT_A_RANK)
        raise RuntimeError("this process is not a rank of a simulated cluster")
    return active
