"""Streams and events. A kernel has ended when it returns, so none has anything to wait for."""

import itertools
import threading
import time
from typing import Any, NoReturn

from ..patches.gpu_internals import Device
from . import devices, errors

_ids = itertools.count(1)


class _StandIn:
    def __getattr__(self, name: str) -> NoReturn:
        raise errors.missing(f"{type(self).__name__}.{name}")


class Stream(_StandIn):
    # This is CUDA's number among PyTorch's types of device.
    device_type = 1

    def __init__(self, device: Any = None, priority: int = 0, **kwargs: Any) -> None:
        self.device_index = devices.index_of(device)
        self.device = Device("cuda", self.device_index)
        self.priority = priority
        self.stream_id = kwargs["stream_id"] if "stream_id" in kwargs else next(_ids)
        self.cuda_stream = self.stream_id
        self._outer: list[Stream] = []

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and repr(self) == repr(other)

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
        return True

    def is_capturing(self) -> bool:
        return False

    def synchronize(self) -> None:
        pass

    def wait_stream(self, stream: "Stream") -> None:
        pass

    def wait_event(self, event: "Event") -> None:
        pass


class Event(_StandIn):
    def __init__(self, *args: Any, enable_timing: bool = False, **kwargs: Any) -> None:
        # The first argument of `torch.cuda.Event` is this flag, and that of `torch.Event` a device.
        self._is_timed = enable_timing or (bool(args) and args[0] is True)
        self._recorded_at: float | None = None
        self.device: Any = None

    def record(self, stream: Stream | None = None) -> None:
        self.device = (stream or current()).device
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        return 1000 * (end_event.read_clock() - self.read_clock())

    def read_clock(self) -> float:
        if not self._is_timed:
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._recorded_at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return self._recorded_at

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def wait(self, stream: Stream | None = None) -> None:
        pass


class _Thread(threading.local):
    def __init__(self) -> None:
        self.current: dict[int, Stream] = {}


_thread = _Thread()


def default(device: Any = None) -> Stream:
    return Stream(device, stream_id=0)


def current(device: Any = None) -> Stream:
    index = devices.index_of(device)
    if index not in _thread.current:
        _thread.current[index] = default(index)
    return _thread.current[index]


def make_current(stream: Stream | None) -> None:
    if stream is not None:
        devices.exchange(stream.device_index)
        _thread.current[stream.device_index] = stream
