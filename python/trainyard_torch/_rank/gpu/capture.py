"""Records what a thread puts on its GPU while a CUDA graph is captured, and does it again.

A real capture runs nothing. Here the kernels do run, so that their results have shapes and memory,
and what they have changed is put back at the end. A replay runs them on the same memory.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..patches.gpu_internals import HostGenerator, host_size, storage_of
from ..timeline import LAUNCH_TIME, host
from . import devices, generator

# The host has to wait for these kernels, to learn the shapes of their results.
_SYNCHRONIZING = ("nonzero", "masked_select", "bincount", "unique", "unique2", "unique_consecutive")


class _Thread(threading.local):
    capture: "Capture | None" = None
    is_replaying = False


_thread = _Thread()


def current() -> "Capture | None":
    return _thread.capture


def is_in_graph() -> bool:
    return _thread.capture is not None or _thread.is_replaying


def forbid(what: str) -> None:
    """Raises as CUDA does, if a graph is being captured."""
    if _thread.capture:
        raise torch.AcceleratorError(
            "CUDA error: operation not permitted when stream is capturing\n"
            f"A CUDA graph cannot hold {what}, for which the host waits."
        )


class Capture:
    """`pool` is added to the ids of streams, so that the graph's blocks are kept apart."""

    def __init__(self, pool: int) -> None:
        if _thread.capture:
            raise RuntimeError("Cannot begin a capture while another is under way in this thread.")
        self.pool = pool
        # These are called at its end.
        self.undoing: list[Callable[[], object]] = []
        # What stands for an object of the capture, such as a collective, in the current replay.
        self.repeats: dict[object, Any] = {}
        self._actions: list[Callable[[], object]] = []
        # The host's storages that the graph uses, by their id, each with its largest size.
        self._storages: dict[int, tuple[Any, int]] = {}
        self._contents_before: list[tuple[Any, Any]] = []
        self._generator = generator.default(devices.current())
        self._offset = self._generator.get_offset()
        self._salt = 0
        _thread.capture = self

    def add(self, action: Callable[[], object]) -> None:
        self._actions.append(action)

    def note(self, tensors: Any, is_new: bool = False) -> None:
        """This has to come before the capture changes these tensors of the host."""
        for tensor in tensors_in(tensors):
            if tensor.is_meta:
                continue
            storage = storage_of(tensor)
            if id(storage) not in self._storages and not is_new:
                self._contents_before.append((storage, storage.clone()))
            _, size = self._storages.get(id(storage), (None, 0))
            self._storages[id(storage)] = storage, max(size, host_size(storage))

    def run_kernel(
        self, name: str, compute: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """`compute` takes the list of arguments and the dictionary of keywords."""
        self.note([args, list(kwargs.values())])
        result = compute(args, kwargs)
        # A kernel may have grown one of its arguments.
        self.note([args, list(kwargs.values()), result], is_new=True)
        if name in _SYNCHRONIZING or isinstance(result, int | float | complex):
            forbid(f"{name}, as in .item() or `if tensor:`" if "scalar" in name else name)

        def repeat() -> None:
            keywords = {key: self._salted(value) for key, value in kwargs.items()}
            again = compute([self._salted(value) for value in args], keywords)
            for kept, new in zip(tensors_in(result), tensors_in(again), strict=True):
                if kept.shape != new.shape:
                    raise RuntimeError(
                        f"A CUDA graph cannot hold {name}, whose shape depends on data"
                    )
                if kept is not new:
                    kept.copy_(new)

        self.add(repeat)
        return result

    def end(self) -> None:
        _thread.capture = None
        self._generator.set_offset(self._offset)
        for storage, before in self._contents_before:
            if host_size(storage) == host_size(before):
                storage.copy_(before)
        self._contents_before.clear()
        while self.undoing:
            self.undoing.pop()()

    def replay(self) -> None:
        self._salt = self._generator.for_next_kernel().initial_seed()
        # FSDP frees its parameters by shrinking their storages. A real graph keeps their memory.
        shrunk = [(each, host_size(each), size) for each, size in self._storages.values()]
        shrunk = [(storage, now, size) for storage, now, size in shrunk if now < size]
        for storage, _, size in shrunk:
            storage.resize_(size)
        # One launch starts all the kernels.
        host.time += LAUNCH_TIME
        host.launch_time = 0.0
        _thread.is_replaying = True
        try:
            with torch.inference_mode():
                for action in self._actions:
                    action()
        finally:
            _thread.is_replaying = False
            host.launch_time = LAUNCH_TIME
            self.repeats.clear()
            for storage, now, _ in shrunk:
                storage.resize_(now)

    def _salted(self, value: Any) -> Any:
        """Each replay draws new numbers, and kernels that drew the same ones still do."""
        if isinstance(value, HostGenerator):
            return HostGenerator().manual_seed(value.initial_seed() ^ self._salt)
        return value


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
