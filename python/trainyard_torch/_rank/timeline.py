"""When a rank's kernels run.

A rank's host launches kernels onto streams, and runs ahead of them. A stream that has to wait for a
call cannot know its time until the simulator has ended that call, and queues its work meanwhile.
"""

import collections
from collections.abc import Callable
from typing import Any

from .._measures import Label, Launch

# The seconds in which PyTorch's eager mode launches a kernel.
LAUNCH_TIME = 8e-6
# The host has to wait while a stream has so many kernels that have not ended.
_QUEUE_DEPTH = 1024
# A trace has so many kernels of a rank.
_MOST_TRACED = 200_000


class Mark:
    """A point on a stream, or the end of a call. Its time is None until that is known."""

    __slots__ = ("source", "time", "totals", "waiting")

    def __init__(self, source: Any) -> None:
        # The track or the call that it is still waiting for.
        self.source = source
        self.time: float | None = None
        self.waiting: list[Track] = []
        # If it is asked for them, its track's totals when that got there.
        self.totals: dict[Label | None, float] | None = None

    def reach(self, time: float) -> None:
        """Also lets the streams go on that have waited for it, and those that wait for them."""
        ready = self.set(time)
        while ready:
            ready += ready.pop().advance()

    def set(self, time: float) -> list["Track"]:
        if self.time is None:
            self.time = time
            self.source = None
        waiting, self.waiting = self.waiting, []
        return waiting

    def obstacle(self) -> Any:
        """The call for which it is waiting."""
        source = self.source
        while isinstance(source, Track):
            source = source.awaited().source
        return source


class Host:
    """The rank's CPU."""

    def __init__(self) -> None:
        # It is ahead of the simulator after it has launched kernels. It is behind after the rank
        # has waited for values that a real host would have left to its GPU.
        self.time = 0.0
        self.launch_time = LAUNCH_TIME
        # The factor on all times, for a straggler and for noise.
        self.pace = 1.0
        self.kernels = 0
        self.kernel_seconds = 0.0
        self.traced: list[Launch] | None = None
        # It blocks until a mark's time is known, and says whether it is.
        self.learn: Callable[[Mark], bool] = lambda mark: False


host = Host()


class Track:
    """The times of one stream."""

    def __init__(self, name: tuple[int, int]) -> None:
        self._name = name
        # When it has done all that is not in the queue.
        self._time = 0.0
        # Each entry has the time of its launch, and then a kernel's seconds and label, or else a
        # mark and whether to wait for it. The first waits for a mark whose time is unknown.
        self._queue = collections.deque[tuple[float, Any, Any]]()
        self._queued_kernels = 0
        self._last_ends = collections.deque[float](maxlen=_QUEUE_DEPTH)
        # The seconds of each label's kernels, and under None those of its waits.
        self._totals = collections.defaultdict[Label | None, float](float)

    def run(self, label: Label, seconds: float) -> None:
        while self._queued_kernels >= _QUEUE_DEPTH and host.learn(self.awaited()):
            pass
        if 0 < (ahead := _QUEUE_DEPTH - self._queued_kernels) <= len(self._last_ends):
            host.time = max(host.time, self._last_ends[-ahead])
        seconds *= host.pace
        host.time += host.launch_time * host.pace
        host.kernels += 1
        host.kernel_seconds += seconds
        if self._queue:
            self._queue.append((host.time, seconds, label))
            self._queued_kernels += 1
        else:
            self._execute(host.time, seconds, label)

    def record(self, with_totals: bool = False) -> Mark:
        mark = Mark(self)
        mark.totals = {} if with_totals else None
        self._enqueue(mark, False)
        return mark

    def wait(self, mark: Mark) -> None:
        self._enqueue(mark, True)

    def awaited(self) -> Mark:
        return self._queue[0][1]

    def advance(self) -> list["Track"]:
        """Works through the queue as far as times are known. Gives the tracks that can now."""
        ready = []
        while self._queue:
            launched, what, how = self._queue[0]
            if not isinstance(what, Mark):
                self._queued_kernels -= 1
                self._execute(launched, what, how)
            elif not how:
                if what.totals is not None:
                    what.totals.update(self._totals)
                ready += what.set(max(self._time, launched))
            elif what.time is None:
                what.waiting.append(self)
                break
            else:
                self._totals[None] += max(0.0, what.time - max(self._time, launched))
                self._time = max(self._time, what.time)
            self._queue.popleft()
        return ready

    def _enqueue(self, mark: Mark, is_awaited: bool) -> None:
        self._queue.append((host.time, mark, is_awaited))
        if len(self._queue) == 1:
            self.advance()

    def _execute(self, launched: float, seconds: float, label: Label) -> None:
        start = max(self._time, launched)
        self._time = start + seconds
        self._last_ends.append(self._time)
        self._totals[label] += seconds
        if host.traced is not None and seconds and host.kernels <= _MOST_TRACED:
            host.traced.append((self._name, label, start, seconds))
