"""The handle of an asynchronous call, and the futures that come from it.

A result lands in its tensors as late as PyTorch's contract allows: at `wait`, when `is_completed`
gives True, before the future's callbacks, or when the backend's rules say that a later call has
seen it. A missing `wait` therefore always shows. On a GPU, `gpu/calls.py` may put it off further.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from time import sleep
from typing import Any

import torch
import torch.distributed as dist

from . import scheduler, threads
from .checks import in_flight
from .gpu import calls, capture, streams
from .patches import backends as patches
from .pending import Lane, Pending

# The real seconds between two looks of the thread that completes forgotten futures.
_FORGOTTEN_AFTER = 0.25

# The works whose futures have been asked for and are not complete, oldest first.
_promised: dict["Work", None] = {}
# The lanes that have had calls since the rank last waited for all of them.
_used_lanes: dict[Lane, None] = {}
_lock = threading.RLock()
_helper: threading.Thread | None = None


def hidden_from_dynamo(cls: patches.Class) -> patches.Class:
    """Without this, `torch.compile` would trace into the methods."""
    for name, method in list(vars(cls).items()):
        if inspect.isfunction(method) and not name.startswith("_"):
            setattr(cls, name, torch.compiler.disable(method))
    return cls


@hidden_from_dynamo
@patches.with_private_names_of_work
class Work(dist.Work):
    def __init__(self, steps: Sequence[Pending], result: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.steps = list(steps)
        self._result = list(result)
        self._future: Any = None
        if steps and steps[0].lane:
            _used_lanes[steps[0].lane] = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        on_gpu = [step for step in self.steps if step.end]
        stream = streams.current_on(on_gpu[0].gpu) if on_gpu else None
        if graph := capture.current():
            graph.add(functools.partial(_wait_again, graph, self.steps, stream))
        if timeout or any(step.blocks_host for step in self.steps):
            self.block(timeout)
        return self.order(stream)

    def block(self, timeout: timedelta | None = None) -> None:
        """The host waits for the calls."""
        rank = scheduler.current()
        for pending in self.steps:
            if not rank.wait([pending], timeout.total_seconds() if timeout else None):
                for step in self.steps:
                    rank.abandon(step)
                assert pending.call.group
                what = pending.expiry or f"Timed out after {timeout} in {pending.call.title}"
                error = dist.DistBackendError(f"[{pending.call.group.backend}] {what}")
                if pending.expiry and _promised.pop(self, False) is None:
                    self._future.set_exception(error)
                raise error

    def order(self, stream: streams.Stream | None) -> bool:
        """Whatever comes next, on the host or on that stream, may use the calls' tensors."""
        rank = scheduler.current()
        with _lock:
            was_promised = _promised.pop(self, False) is None
            in_flight.end(self.steps)
            for pending in self.steps:
                rank.land(pending)
        if stream:
            calls.order_stream([step for step in self.steps if step.end], stream)
        if was_promised:
            self._future.set_result(self._result)
        return True

    def is_completed(self) -> bool:
        if unfinished := self.unfinished():
            scheduler.current().poll(unfinished[-1:])
        return not self.unfinished() and self.wait()

    def synchronize(self) -> None:
        self.wait()

    def is_success(self) -> bool:
        return True

    def exception(self) -> None:
        return None

    def result(self) -> list[torch.Tensor]:
        return self._result

    def source_rank(self) -> int:
        if not self.steps or self.steps[0].sender is None:
            raise RuntimeError("only a receive that has been waited for has a source rank")
        group = self.steps[0].call.group
        assert group
        return group.members.index(group.present[self.steps[0].sender])

    def get_future(self) -> Any:
        if self._future is None:
            self._future = torch.futures.Future()
            _promised[self] = None
            has_landed = all(step.is_finished and not step.land for step in self.steps)
            # DDP waits for its futures in C++, where the rank cannot hand over. It does so in a
            # callback at the end of the backward pass, so they are completed in an earlier one.
            # With `static_graph` it asks from inside such a callback, and that is too late.
            if has_landed or patches.is_at_end_of_backward():
                self.wait()
            elif patches.is_in_backward():
                patches.at_end_of_backward(_complete_futures_of_backward)
            else:
                _start_helper()
        return self._future

    def unfinished(self) -> list[Pending]:
        return [step for step in self.steps if not step.is_finished]


def _wait_again(
    graph: capture.Capture, captured: Sequence[Pending], stream: streams.Stream | None
) -> None:
    work = Work([graph.repeats[each] for each in captured if each in graph.repeats], [])
    if any(step.blocks_host for step in work.steps):
        work.block()
    work.order(stream)


def completing_futures_first(wait: Callable[[Any], object]) -> Callable[[Any], object]:
    def waiting(future: Any) -> object:
        complete_futures(until=lambda: patches.is_future_done(future))
        return wait(future)

    return torch.compiler.disable(waiting)


def polling_futures_first(done: Callable[[Any], bool]) -> Callable[[Any], bool]:
    def polling(future: Any) -> bool:
        if not done(future):
            poll_futures()
        return done(future)

    return torch.compiler.disable(polling)


def wait_for_all() -> None:
    """Waits for NCCL's calls, as a GPU that is synchronised does. gloo's do not run on it."""
    while _used_lanes:
        lane = next(iter(_used_lanes))
        wait_for_lane(lane)
        _used_lanes.pop(lane, None)
        # The callbacks of these may make further calls.
        for work in list(_promised):
            if work.steps and work.steps[0].lane is lane:
                work.wait()


def wait_for_lane(lane: Lane) -> None:
    work = Work([pending for pending in lane.last if not pending.is_abandoned], [])
    work.block()
    work.wait()


def complete_futures(until: Callable[[], bool] = lambda: False) -> None:
    """Completes futures, and so runs their callbacks, until there are no more or `until` holds."""
    while not until() and (works := list(_promised)):
        finished = next((work for work in works if not work.unfinished()), None)
        if finished:
            finished.wait()
        elif unfinished := [call for work in works for call in work.unfinished()]:
            scheduler.current().wait(unfinished)


def complete_finished_futures() -> None:
    for work in list(_promised):
        if not work.unfinished():
            work.wait()


def _complete_futures_of_backward() -> None:
    """In the order of their making, so that callbacks make their calls alike on all ranks."""
    while work := next((work for work in list(_promised) if _is_collective(work)), None):
        work.wait()


def _is_collective(work: Work) -> bool:
    return any(step.call.verb not in ("send", "recv") for step in work.steps)


def poll_futures() -> None:
    if works := list(_promised):
        scheduler.current().poll([call for work in works for call in work.unfinished()])
        complete_finished_futures()


def _start_helper() -> None:
    global _helper
    with _lock:
        if _helper is None:
            _helper = threading.Thread(target=_help, name="trainyard futures", daemon=True)
            _helper.start()


def _help() -> None:
    """Completes a future for which the rank waits in a way that is not seen here: in C++, or on an
    event that a callback sets. On a cluster, the backend's own threads would."""
    global _helper
    while True:
        oldest = next(iter(list(_promised)), None)
        sleep(_FORGOTTEN_AFTER)
        while oldest in _promised and scheduler.current().is_left_alone():
            if not threads.others_come_to_rest(within=0.01):
                break
            # Whoever waits for the future gets this error from it.
            with contextlib.suppress(dist.DistBackendError):
                poll_futures()
        with _lock:
            if not _promised:
                _helper = None
                return
