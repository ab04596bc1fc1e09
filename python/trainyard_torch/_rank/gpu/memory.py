"""Storages and tensors on the simulated GPU, and their values on the host."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._native import Block
from .. import scheduler
from ..patches import gpu_internals as internals
from ..patches import training
from ..patches.gpu_internals import host_size, set_storage, storage_of
from ..pending import Pending
from . import holders, streams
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


class Contents:
    """What a storage holds as `memory`. Its `block` is apart, as this may outlive the storage."""

    __slots__ = ("allocator", "awaited", "size")

    def __init__(self, allocator: Allocator, size: int) -> None:
        self.allocator = allocator
        self.size = size
        # The calls that use it, and that a stream has been told to wait for.
        self.awaited: list[Pending] = []

    def settle(self) -> None:
        """A real kernel would wait on its stream. Here the values are needed at its launch."""
        rank = scheduler.current()
        while self.awaited and rank.await_on_gpu(self.awaited[0]):
            rank.land(self.awaited.pop(0))


class Memory(Contents):
    """The values of a storage."""

    __slots__ = ("values", "views")

    def __init__(self, allocator: Allocator, values: Tensor, layout: Layout) -> None:
        super().__init__(allocator, host_size(storage_of(values)))
        self.values = values
        # The views that kernels have been given.
        self.views = {layout: values}

    @property
    def host_storage(self) -> Any:
        if self.awaited:
            self.settle()
        return storage_of(self.values)

    def resize(self, size: int) -> None:
        self.host_storage.resize_(size)
        self.views.clear()
        self.size = size

    def view(self, tensor: Tensor) -> Tensor:
        """The values of a tensor that is on this memory. Their shape must be left as it is."""
        if tensor.is_conj() or tensor.is_neg():
            return self.new_view(tensor)
        return self.view_of_plain(tensor)

    def view_of_plain(self, tensor: Tensor) -> Tensor:
        if self.awaited:
            self.settle()
        layout = tensor.size(), tensor.stride(), tensor.storage_offset(), tensor.dtype
        view = self.views.get(layout)
        if view is None:
            if len(self.views) == _MOST_VIEWS:
                self.views.clear()
            view = self.views[layout] = self.new_view(tensor)
        return view

    def new_view(self, tensor: Tensor) -> Tensor:
        if self.awaited:
            self.settle()
        values = self.values
        if values.dtype is not tensor.dtype:
            values = internals.host_empty((0,), dtype=tensor.dtype).set_(self.host_storage)
        view = values.as_strided(tensor.size(), tensor.stride(), tensor.storage_offset())
        if tensor.is_conj() or tensor.is_neg():
            internals.copy_lazy_bits(tensor, view)
        return view


class _Shared:
    """Stands for a block that other streams use, and that cannot be reused until they have."""

    def __init__(self, allocator: Allocator, block: Block) -> None:
        self.label = block.label
        self.stream = block.stream
        self.users: set[streams.Stream] = set()
        self._end = functools.partial(allocator.free_after, block, self.users)

    def __del__(self) -> None:
        self._end()


def record_stream(tensor: Tensor, stream: streams.Stream) -> None:
    storage = storage_of(training.local_part(tensor))
    block = getattr(storage, "block", None)
    if block and block.stream != stream.stream_id:
        if not isinstance(block, _Shared):
            block = storage.block = _Shared(storage.memory.allocator, block)
        block.users.add(stream)


def resize(storage: Any, size: int) -> None:
    """As in CUDA, the new block is taken before the old one is freed."""
    block = storage.memory.allocator.take(size, holders.OTHER, (size,), torch.uint8)
    storage.memory.resize(size)
    storage.block = block


def follow(tensor: Tensor, view: Tensor) -> None:
    """Gives a tensor the shape to which a kernel has resized its view."""
    storage = storage_of(tensor)
    if (size := host_size(storage_of(view))) > storage.memory.size:
        resize(storage, size)
    set_storage(tensor, storage, view.storage_offset(), view.size(), view.stride())


def bytes_spanned(size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> int:
    if 0 in size:
        return 0
    last = sum([(length - 1) * step for length, step in zip(size, stride, strict=True)])
    return (last + 1) * dtype.itemsize


def memory_of(storage: Any) -> Any:
    return getattr(storage, "memory", None)


def holds(tensor: Tensor) -> bool:
    """Whether a tensor is on a simulated GPU."""
    return internals.device_of(tensor).type == internals.BACKEND


def host_view(tensor: Tensor) -> Tensor:
    """A tensor on the CPU that shares the values of one on a GPU. In a dry run it is on "meta"."""
    return storage_of(tensor).memory.new_view(tensor)


def host_address(tensor: Tensor) -> int:
    start = storage_of(tensor).memory.host_storage.data_ptr()
    return start + tensor.storage_offset() * tensor.itemsize


def adopt(allocator: Allocator, values: Tensor, kind: str) -> Tensor:
    """A tensor on a GPU that is like `values`, and takes over its storage."""
    if values.layout is not torch.strided or values.is_nested or values.is_quantized:
        raise unsupported("sparse, nested or quantized tensors")
    if values.is_conj() or values.is_neg():
        values = values.resolve_conj().resolve_neg()
    layout = values.size(), values.stride(), values.storage_offset(), values.dtype
    return new_tensor(Memory(allocator, values, layout), layout, kind)


def new_tensor(memory: Contents, layout: Layout, kind: str) -> Tensor:
    size, stride, offset, dtype = layout
    allocator = memory.allocator
    storage = internals.storage_at(next(_addresses), allocator.device, _SIZE_FOR_CPP)
    storage.block = allocator.take(memory.size, kind, size, dtype)
    storage.memory = memory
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
