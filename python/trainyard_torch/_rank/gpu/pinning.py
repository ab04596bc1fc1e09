"""Pinned memory. A backend in Python has no allocator for it, so it is ordinary memory, marked."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..patches import gpu_internals as internals
from ..patches.gpu_internals import storage_of


def pinning(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def kernel(*args: Any, pin_memory: bool | None = None, **kwargs: Any) -> Tensor:
        tensor = make(*args, **kwargs)
        return _marked(tensor) if pin_memory else tensor

    return kernel


def pinned_copy(tensor: Tensor, device: object = None) -> Tensor:
    copy = internals.host_empty_strided(tensor.size(), tensor.stride(), dtype=tensor.dtype)
    return _marked(copy.copy_(tensor))


def is_pinned(tensor: Tensor, device: object = None) -> bool:
    return hasattr(storage_of(tensor), "is_page_locked")


def _marked(tensor: Tensor) -> Tensor:
    storage = storage_of(tensor)
    storage.is_page_locked = True
    return tensor
