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

# The sizes, the strides, the offset and the type of a view.
Layout = tuple[torch.Size, tuple[int, ...], int, torch.dtype]
# A storage is viewed alike in each step, as a bucket of DDP's is for each of its parameters.
_MOST_VIEWS = 256


class Memory:
    """The contents of a storage, which holds this as `memory`."""

    __slots__ = ("allocator", "values", "views", "taken")

    def __init__(self, allocator: Allocator, values: Tensor, layout: Layout) -> None:
        self.allocator = allocator
        self.values = values
        # The views that kernels have been given.
        self.views = {layout: values}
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
        self.views.clear()
        self.host_storage.resize_(size)

    def view(self, tensor: Tensor) -> Tensor:
        """The values of a tensor that is on this memory. Their shape must be left as it is."""
        if tensor.is_conj() or tensor.is_neg():
            return self.new_view(tensor)
        layout = tensor.size(), tensor.stride(), tensor.storage_offset(), tensor.dtype
        view = self.views.get(layout)
        if view is None:
            if len(self.views) == _MOST_VIEWS:
                self.views.clear()
            view = self.views[layout] = self.new_view(tensor)
        return view

    def new_view(self, tensor: Tensor) -> Tensor:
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
    return storage_of(tensor).memory.new_view(tensor)


def host_address(tensor: Tensor) -> int:
    start = storage_of(tensor).memory.host_storage.data_ptr()
    return start + tensor.storage_offset() * tensor.itemsize


def adopt(allocator: Allocator, values: Tensor) -> Tensor:
    """A tensor on a GPU that is like `values`, and takes over its storage."""
    if values.layout is not torch.strided or values.is_nested or values.is_quantized:
        raise unsupported("sparse, nested or quantized tensors")
    if values.is_conj() or values.is_neg():
        values = values.resolve_conj().resolve_neg()
    layout = values.size(), values.stride(), values.storage_offset(), values.dtype
    size, stride, offset, dtype = layout
    storage = internals.storage_at(next(_addresses), allocator.device, _SIZE_FOR_CPP)
    storage.memory = Memory(allocator, values, layout)
    blank = _blank(allocator.device, dtype, torch.is_inference_mode_enabled())
    return set_storage(blank.data, storage, offset, size, stride)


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
