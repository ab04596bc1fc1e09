"""Large tensors on the CPU that have no values: a model's weights, and copies from a GPU.

Such a tensor is blank: it has zeros, on pages that were never touched and so take no memory.
"""

import ctypes
import mmap
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ..patches.gpu_internals import has_storage, host_size, storage_of

LEAST_BYTES = 1 << 20

_libc = ctypes.CDLL(None)


def is_blank(storage: Any) -> bool:
    return hasattr(storage, "is_blank")


def mark(tensor: Tensor) -> None:
    storage = storage_of(tensor)
    if not is_blank(storage) and tensor.nbytes == host_size(storage):
        mark_storage(storage)


def mark_storage(storage: Any) -> None:
    storage.is_blank = True
    # Any other storage is a file's, or is shared with another process.
    if storage.resizable():
        start = storage.data_ptr()
        end = start + host_size(storage)
        first = min(start + -start % mmap.PAGESIZE, end)
        last = max(end - end % mmap.PAGESIZE, first)
        ctypes.memset(start, 0, first - start)
        ctypes.memset(last, 0, end - last)
        _libc.madvise(ctypes.c_void_p(first), ctypes.c_size_t(last - first), mmap.MADV_DONTNEED)


def making_parameters(make: Callable[..., Any]) -> Any:
    def new(*args: Any, **kwargs: Any) -> Any:
        made = make(*args, **kwargs)
        is_plain = type(made).__torch_dispatch__ is Tensor.__torch_dispatch__
        if is_plain and made.is_cpu and made.layout is torch.strided and made.is_floating_point():
            if made.nbytes >= LEAST_BYTES:
                mark(made)
        return made

    return staticmethod(new)


def _holds(tensor: Tensor) -> bool:
    is_plain = (
        type(tensor) in (Tensor, Parameter) and tensor.is_cpu and tensor.layout is torch.strided
    )
    return is_plain and has_storage(tensor) and is_blank(storage_of(tensor))


def skipping(run: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For what changes a tensor in place."""

    def kernel(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return tensor if _holds(tensor) else run(tensor, *args, **kwargs)

    return kernel


def copying(copy: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def kernel(target: Tensor, source: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not isinstance(source, Tensor):
            return target.fill_(source)
        if target.nbytes >= LEAST_BYTES and _holds(source):
            mark(target)
        if _holds(target) and not _holds(source) and not source.is_floating_point():
            # It is no weight, but a buffer that is used again.
            if target.nbytes == host_size(storage := storage_of(target)):
                del storage.is_blank
        elif _holds(target) and target.shape == source.shape:
            return target
        return copy(target, source, *args, **kwargs)

    return kernel
