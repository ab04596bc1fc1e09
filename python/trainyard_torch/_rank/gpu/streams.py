"""Streams and events. They order the times of kernels. Values are computed at the launch."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

from .. import scheduler
from ..patches.gpu_internals import Device
from ..timeline import Mark, Track, host
from . import capture, devices, errors

Method = TypeVar("Method", bound=Callable[..., None])

# PyTorch has so many streams of each priority, and hands them out in turn.
_POOL = 32

_made = collections.Counter[int]()
# By the GPU and the stream's id.
tracks: dict[tuple[int, int], Track] = {}
_stand_ins: dict[Track, Track] = {}


class _StandIn:
    def __getattr__(self, name: str) -> NoReturn:
        raise errors.missing(f"{type(self).__name__}.{name}")


def _held_by_graphs(method: Method) -> Method:
    @functools.wraps(method)
    def run(*args: Any) -> None:
        if graph := capture.current():
            graph.add(functools.partial(method, *args))
        method(*args)

    return run  # type: ignore[return-value]


class Stream(_StandIn):
    # This is CUDA's number among PyTorch's types of device.
    device_type = 1

    def __init__(self, device: Any = None, priority: int = 0, **kwargs: Any) -> None:
        self.device_index = devices.index_of(device)
        self.device = Device("cuda", self.device_index)
        self.priority = priority
        if "stream_id" in kwargs:
            self.stream_id = kwargs["stream_id"]
        else:
            self.stream_id = 1 + _made[priority] % _POOL + _POOL * max(0, -priority)
            _made[priority] += 1
        self.cuda_stream = self.stream_id
        name = self.device_index, self.stream_id
        self.own_track = tracks.get(name) or tracks.setdefault(name, Track(name))
        self._outer: list[Stream] = []

    @property
    def track(self) -> Track:
        return _stand_ins.get(self.own_track, self.own_track)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and self.own_track is other.own_track

    def __hash__(self) -> int:
        return hash((self.device_index, self.stream_id))

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.stream_id:#x}>"

    def __enter__(self) -> "Stream":
        self._outer.append(current())
        make_current(self)
        return self

    def __exit__(self, *error: object) -> None:
        make_current(self._outer.pop())

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return _has_passed(self.track.record())

    def is_capturing(self) -> bool:
        return False

    def synchronize(self) -> None:
        scheduler.current().synchronize(self.track.record())

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def wait_event(self, event: "Event") -> None:
        _wait(self, event)


class Event(_StandIn):
    def __init__(self, *args: Any, enable_timing: bool = False, **kwargs: Any) -> None:
        # The first argument of `torch.cuda.Event` is this flag, and that of `torch.Event` a device.
        self._is_timed = enable_timing or (bool(args) and args[0] is True)
        self.mark: Mark | None = None
        self.device: Any = None

    def record(self, stream: Stream | None = None) -> None:
        _record(stream or current(), self)

    def elapsed_time(self, end_event: "Event") -> float:
        return 1000 * (end_event.read_clock() - self.read_clock())

    def read_clock(self) -> float:
        if not self._is_timed:
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self.mark is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        scheduler.current().learn(self.mark)
        return host.time if self.mark.time is None else self.mark.time

    def query(self) -> bool:
        return self.mark is None or _has_passed(self.mark)

    def synchronize(self) -> None:
        if self.mark:
            scheduler.current().synchronize(self.mark)

    def wait(self, stream: Stream | None = None) -> None:
        _wait(stream or current(), self)


@_held_by_graphs
def _record(stream: Stream, event: Event) -> None:
    event.device = stream.device
    event.mark = stream.track.record()


@_held_by_graphs
def _wait(stream: Stream, event: Event) -> None:
    if event.mark:
        stream.track.wait(event.mark)


def _has_passed(mark: Mark) -> bool:
    """If not, a moment passes, so that a loop of such questions ends."""
    if mark.time is None:
        scheduler.current().poll([mark.obstacle()])
    elif mark.time > host.time:
        host.time += max(host.launch_time, (mark.time - host.time) / 8)
    return mark.time is not None and mark.time <= host.time


class _Thread(threading.local):
    def __init__(self) -> None:
        self.current: dict[int, Stream] = {}


_thread = _Thread()


def default(device: Any = None) -> Stream:
    return Stream(device, stream_id=0)


def current(device: Any = None) -> Stream:
    return current_on(devices.index_of(device))


def current_on(index: int) -> Stream:
    return _thread.current.get(index) or _thread.current.setdefault(index, default(index))


def make_current(stream: Stream | None) -> None:
    if stream is not None:
        devices.exchange(stream.device_index)
        _thread.current[stream.device_index] = stream


@contextlib.contextmanager
def in_place_of(captured: Stream) -> Iterator[None]:
    """A graph is replayed on the current stream, whichever it was captured on."""
    _stand_ins[captured.own_track] = current().track
    try:
        yield
    finally:
        del _stand_ins[captured.own_track]


def synchronize(index: int | None) -> None:
    """The host waits for all streams of a GPU, or with None for those of all."""
    for (gpu, _), track in list(tracks.items()):
        if index in (gpu, None):
            scheduler.current().synchronize(track.record())


def learn_times() -> None:
    """Lets all calls end for which a stream waits, in no time of the host's."""
    for track in list(tracks.values()):
        scheduler.current().learn(track.record())
