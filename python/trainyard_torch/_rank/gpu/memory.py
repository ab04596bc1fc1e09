"""Storages and tensors on the simulated GPU, and their values on the host."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..patches import gpu_internals as internals
from ..patches.gpu_internals import host_size, set_storage, storage_of
from .allocator import Allocator
from .errors import unsupported

# Nothing can be read there. The host's addresses would go stale when a storage is resized, and
# libraries compare addresses to tell whether tensors share memory.
_addresses = itertools.count(1 << 56, 1 << 32)
# C++ cannot resize such a storage, so it is told of one that is large enough for any view. The
# bounds are checked when a kernel takes its view on the host.
_SIZE_FOR_CPP = 1 << 46

_is_leaving = False


class Memory:
    """The contents of a storage, which holds this as `memory`."""

    __slots__ = ("allocator", "values", "taken")

    def __init__(self, allocator: Allocator, values: Tensor) -> None:
        self.allocator = allocator
        # Any tensor on the host's storage. Views are made faster of a tensor than of a storage.
        self.values = values
        self.taken = 0
        self.taken = allocator.take(host_size(storage_of(values)))

    def __del__(self) -> None:
        self.allocator.give_back(self.taken)

    @property
    def host_storage(self) -> Any:
        return storage_of(self.values)

    def resize(self, size: int) -> None:
        """As in CUDA, the new block is taken before the old one is freed."""
        taken = self.allocator.take(size)
        self.allocator.give_back(self.taken)
        self.taken = taken
        self.host_storage.resize_(size)

    def view(self, tensor: Tensor) -> Tensor:
        """The values of a tensor that is on this memory."""
        values = self.values
        if values.dtype is not tensor.dtype:
            values = internals.host_empty((0,), dtype=tensor.dtype).set_(self.host_storage)
        view = values.as_strided(tensor.size(), tensor.stride(), tensor.storage_offset())
        if tensor.is_conj() or tensor.is_neg():
            internals.copy_lazy_bits(tensor, view)
        return view

    def follow(self, tensor: Tensor, view: Tensor) -> None:
        """Gives a tensor the shape to which a kernel has resized its view."""
        if (size := host_size(self.host_storage)) > self.taken:
            self.resize(size)
        set_storage(tensor, storage_of(tensor), view.storage_offset(), view.size(), view.stride())


def memory_of(storage: Any) -> Memory | None:
    return getattr(storage, "memory", None)


def holds(tensor: Tensor) -> bool:
    """Whether a tensor is on a simulated GPU."""
    return internals.device_of(tensor).type == internals.BACKEND


def host_view(tensor: Tensor) -> Tensor:
    """A tensor on the CPU that shares the values of one on a GPU."""
    return storage_of(tensor).memory.view(tensor)


def new_storage(allocator: Allocator, values: Tensor) -> Any:
    """It takes over the storage of `values`."""
    storage = internals.storage_at(next(_addresses), allocator.device, _SIZE_FOR_CPP)
    storage.memory = Memory(allocator, values)
    return storage


def adopt(allocator: Allocator, values: Tensor) -> Tensor:
    """A tensor on a GPU that is like `values`, and takes over its storage."""
    if values.layout is not torch.strided or values.is_nested or values.is_quantized:
        raise unsupported("sparse, nested or quantized tensors")
    if values.is_conj() or values.is_neg():
        values = values.resolve_conj().resolve_neg()
    return set_storage(
        _blank(allocator.device, values.dtype, torch.is_inference_mode_enabled()).data,
        new_storage(allocator, values),
        values.storage_offset(),
        values.size(),
        values.stride(),
    )


@functools.cache
def _blank(device: Any, dtype: torch.dtype, is_for_inference: bool) -> Tensor:
    return internals.blank_tensor(device, dtype)


@contextlib.contextmanager
def leaving_the_rank() -> Iterator[None]:
    """Tensors that are pickled meanwhile come back on the CPU, as the caller has no such GPU."""
    global _is_leaving
    _is_leaving = True
    try:
        yield
    finally:
        _is_leaving = False


def tag_for_the_caller(storage: Any) -> str | None:
    return "cpu" if _is_leaving and memory_of(storage) else None
