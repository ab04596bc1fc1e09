"""The methods of `UntypedStorage` that C++ cannot run on a storage of the simulated GPU."""

from collections.abc import Callable
from typing import Any

import torch

from . import devices
from . import memory as memories
from .memory import memory_of

Method = Callable[..., Any]


def making(new: Method) -> Any:
    """For `__new__`."""

    def make(cls: type, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        if device is None:
            return new(cls, *args, **kwargs)
        if not devices.is_gpu(torch.device(device)):
            return new(cls, *args, device=device, **kwargs)
        if args and not isinstance(args[0], int):
            return torch.tensor(args[0], dtype=torch.uint8, device=device).untyped_storage()
        size = args[0] if args else 0
        return torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()

    return staticmethod(make)


def sizing(method: Method) -> Method:
    def run(storage: Any) -> int:
        memory = memory_of(storage)
        return memory.size if memory else method(storage)

    return run


def always_resizable(method: Method) -> Method:
    return lambda storage: bool(memory_of(storage)) or method(storage)


def on_host(method: Method) -> Method:
    """The method works on the host's storages, which have the values."""

    def run(storage: Any, *args: Any, **kwargs: Any) -> Any:
        own = _host_storage(storage)
        result = method(own, *map(_host_storage, args), **kwargs)
        return storage if result is own else result

    return run


def _host_storage(value: Any) -> Any:
    memory = memory_of(value)
    return memory.host_storage if memory else value


def resizing(resize: Method) -> Method:
    def run(storage: Any, size: int) -> Any:
        if not memory_of(storage):
            return resize(storage, size)
        memories.resize(storage, size)
        return storage

    return run


def making_alike(new: Method) -> Method:
    """For `new`."""

    def run(storage: Any) -> Any:
        return torch.UntypedStorage(device=storage.device) if memory_of(storage) else new(storage)

    return run
