"""Counts the bytes that a rank's tensors take on each GPU, and refuses too many."""

import os
from typing import Any

import torch

from .. import node
from . import devices, ownership

# PyTorch's allocator rounds every size up to a multiple of this.
_BLOCK = 512


class Allocator:
    """One for each GPU. It caches nothing, so what is reserved is what is allocated."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.device = devices.BACKEND_DEVICES[index]
        self.capacity = node.current().gpu.memory
        self.fraction = 1.0
        self.allocated = 0
        self.peak = 0
        self.freed = 0
        self.failures = 0
        self._is_used = False

    def take(self, size: int) -> int:
        """Gives the bytes that were taken for this size, which `give_back` expects."""
        size = -(-size // _BLOCK) * _BLOCK
        if self.allocated + size > self.capacity * self.fraction:
            self.failures += 1
            raise torch.OutOfMemoryError(self._shortage(size))
        self.allocated += size
        if self.allocated > self.peak:
            self.peak = self.allocated
            if not self._is_used:
                self._is_used = True
                ownership.note_first_use(self.index)
        return size

    def give_back(self, taken: int) -> None:
        self.allocated -= taken
        self.freed += taken

    def statistics(self) -> dict[str, Any]:
        """In the form of `torch.cuda.memory_stats_as_nested_dict`. Only bytes are counted."""
        counted = {
            "current": self.allocated,
            "peak": self.peak,
            "allocated": self.allocated + self.freed,
            "freed": self.freed,
        }
        zero = dict.fromkeys(counted, 0)
        found: dict[str, Any] = {"num_ooms": self.failures, "max_split_size": -1}
        for name in ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes"):
            found[name] = {"all": counted, "large_pool": counted, "small_pool": zero}
        for name in ("allocation", "segment", "active", "inactive_split", "inactive_split_bytes"):
            found[name] = {"all": zero, "large_pool": zero, "small_pool": zero}
        for name in ("alloc_retries", "sync_all_streams", "device_alloc", "device_free"):
            found[f"num_{name}"] = 0
        found["num_oom_rejections"] = 0
        return found | {"oversize_allocations": zero, "oversize_segments": zero}

    def _shortage(self, size: int) -> str:
        allowed = f"{_in_words(self.capacity * self.fraction)} allowed; " * (self.fraction < 1)
        return (
            f"CUDA out of memory. Tried to allocate {_in_words(size)}. GPU {self.index} has a "
            f"total capacity of {_in_words(self.capacity)} of which "
            f"{_in_words(self.capacity - self.allocated)} is free. {allowed}Of the allocated "
            f"memory {_in_words(self.allocated)} is allocated by PyTorch, and 0 bytes is reserved "
            "by PyTorch but unallocated."
        )


def _in_words(size: float) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size > 1 << shift:
            return f"{size / (1 << shift):.2f} {unit}"
    return f"{size:.0f} bytes"


class _Allocators(dict[int, Allocator]):
    def __missing__(self, index: int) -> Allocator:
        return self.setdefault(index, Allocator(devices.checked(index)))


allocators = _Allocators()
# The next allocation in a forked process then finds that it may not use CUDA.
os.register_at_fork(after_in_child=allocators.clear)
