"""The memory of each GPU: PyTorch's caching allocator, and what lies outside it."""

import collections
import os
import re
from typing import Any

import torch

from ... import _words as words
from ..._measures import MemoryUse
from ..._native import Block, CachingAllocator
from .. import node, scheduler
from ..timeline import Mark, host
from . import capture, devices, holders, ownership, streams

_MIB = 1 << 20
# CUDA's context with the kernels that it loads, and cuBLAS's workspaces of 32 MiB for the forward
# and the backward thread. The first differs by a few hundred MiB between versions.
_CONTEXT = (500 + 2 * 32) * _MIB
# A smaller GPU, in a run with values, is scaled down with the model. Only its tensors count.
_LEAST_REAL_GPU = 2 << 30
_NO_LIMIT = 2**62

# The pools of the CUDA graphs that are alive, each with their number. They are never released.
graph_pools = collections.Counter[int]()


class Allocator:
    """One for each GPU."""

    # What the program has set in place of the variable.
    settings: str | None = None

    def __init__(self, index: int) -> None:
        gpu = node.current().gpu
        self.index = index
        self.device = devices.BACKEND_DEVICES[index]
        self.capacity = gpu.memory
        self.cache = CachingAllocator()
        self.failures = 0
        self.retries = 0
        self.curve: list[tuple[float, int, int]] = []
        self._fraction = 1.0
        self._is_toy = not node.is_dry() and gpu.memory < _LEAST_REAL_GPU
        self._overheads: dict[str, int] = {}
        self._is_used = False
        # The blocks that have been freed while other streams had yet to use them.
        self._shared: list[tuple[Block, list[Mark]]] = []
        self.configure()
        if not self._is_toy:
            self._overheads["the driver and CUDA's context"] = gpu.withheld + _CONTEXT
        self._set_limits()

    @property
    def fraction(self) -> float:
        return self._fraction

    @fraction.setter
    def fraction(self, fraction: float) -> None:
        self._fraction = fraction
        self._set_limits()

    def configure(self) -> None:
        """Of the other settings, such as that for collecting garbage, none is simulated."""
        variable = os.getenv("PYTORCH_CUDA_ALLOC_CONF") or os.getenv("PYTORCH_ALLOC_CONF", "")
        settings = variable if self.settings is None else self.settings
        is_expandable = re.search(r"\bexpandable_segments\s*:\s*True\b", settings)
        split = re.search(r"\bmax_split_size_mb\s*:\s*([0-9]{1,9})\b", settings)
        self.cache.configure(bool(is_expandable), int(split[1]) * _MIB if split else None)

    def take(self, size: int, kind: str, shape: Any, dtype: Any) -> Block | None:
        """`kind` is what it counts as unless the stack shows more. No bytes need no block."""
        if not size:
            return None
        if self._shared:
            self._take_back_shared()
        graph = capture.current()
        stream = streams.current_on(self.index).stream_id + (graph.pool if graph else 0)
        kind, line = holders.describe_caller(kind)
        request = min(size, _NO_LIMIT), stream, kind, (line, shape, dtype), host.kernel_seconds
        block = self.cache.take(*request)
        if block is None:
            self.retries += 1
            self.release()
            block = self.cache.take(*request)
        if block is None:
            raise self._shortage(f"Tried to allocate {words.size(size)}")
        if not self._is_used:
            self._is_used = True
            ownership.note_first_use(self.index)
        return block

    def set_aside(self, purpose: str, size: int) -> None:
        """Takes memory from the driver, past PyTorch."""
        if self._is_toy:
            return
        if self.free() < size:
            self.release()
        if self.free() < size:
            raise self._shortage(f"Tried to allocate {words.size(size)} for {purpose}")
        self._overheads[purpose] = self._overheads.get(purpose, 0) + size
        self._set_limits()

    def release(self) -> None:
        """Empties the cache. The driver frees memory only when the GPU is idle."""
        if not capture.current():
            streams.synchronize(self.index)
            self._shared.clear()
        kept = [pool + stream for pool in +graph_pools for _, stream in streams.tracks]
        self.cache.release(kept)

    def free_after(self, block: Block, users: set[streams.Stream]) -> None:
        """This is the end of a tensor that was given to `record_stream`."""
        block.retire()
        self._shared.append((block, [stream.track.record() for stream in users]))

    def free(self) -> int:
        taken = self._bytes("allocated_bytes" if self._is_toy else "reserved_bytes")
        return max(0, self.capacity - sum(self._overheads.values()) - taken)

    def statistics(self) -> dict[str, Any]:
        """In the form of `torch.cuda.memory_stats_as_nested_dict`, with all in the large pool."""
        counted = self.cache.statistics()
        zero = dict.fromkeys(counted["allocation"], 0)
        found: dict[str, Any] = {"num_ooms": self.failures, "num_alloc_retries": self.retries}
        for name in (*counted, "segment", "active", "inactive_split", "inactive_split_bytes"):
            own = counted.get(name, zero)
            found[name] = {"all": own, "large_pool": own, "small_pool": zero}
        for name in ("sync_all_streams", "device_alloc", "device_free", "oom_rejections"):
            found[f"num_{name}"] = 0
        found["max_split_size"] = -1
        return found | {"oversize_allocations": zero, "oversize_segments": zero}

    def use(self) -> MemoryUse:
        at_peak = holders.summarize(self.cache.holders(at_peak=True))
        curve = self.curve or self.cache.take_curve()
        return MemoryUse(
            self.index, *self.cache.peaks(), self._overheads, at_peak, self.retries, curve
        )

    def _bytes(self, statistic: str) -> int:
        return self.cache.statistics()[statistic]["current"]

    def _set_limits(self) -> None:
        room = max(0, self.capacity - sum(self._overheads.values()))
        limit = min(room, int(self.capacity * self._fraction))
        self.cache.limit(limit, _NO_LIMIT if self._is_toy else limit)

    def _take_back_shared(self) -> None:
        if any(mark.time is None for _, marks in self._shared for mark in marks):
            scheduler.current().catch_up()
        for entry in list(self._shared):
            if all(mark.time is not None and mark.time <= host.time for mark in entry[1]):
                self._shared.remove(entry)

    def _shortage(self, what: str) -> Exception:
        self.failures += 1
        allocated = self._bytes("allocated_bytes")
        cached = 0 if self._is_toy else self._bytes("reserved_bytes") - allocated
        allowed = f"{words.size(self.capacity * self.fraction)} allowed; " * (self.fraction < 1)
        error = torch.OutOfMemoryError(
            f"CUDA out of memory. {what}. GPU {self.index} has a total capacity of "
            f"{words.size(self.capacity)} of which {words.size(self.free())} is free. {allowed}"
            f"Of the allocated memory {words.size(allocated)} is allocated by PyTorch, and "
            f"{words.size(cached)} is reserved by PyTorch but unallocated."
        )
        holders.label_all()
        holdings = holders.summarize(self.cache.holders(at_peak=False))
        holders.last_shortage = str(error), words.holdings(holdings, self._overheads)
        return error


class _Allocators(dict[int, Allocator]):
    def __missing__(self, index: int) -> Allocator:
        return self.setdefault(index, Allocator(devices.checked(index)))


allocators = _Allocators()
# The next allocation in a forked process then finds that it may not use CUDA.
os.register_at_fork(after_in_child=allocators.clear)
