"""Pinned memory. A backend in Python has no allocator for it, so it is ordinary memory, marked."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..patches import gpu_internals as internals
from ..patches.gpu_internals import storage_of


def make(factory: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """Calls a function that makes a tensor and takes `pin_memory`."""
    if not kwargs.pop("pin_memory", False):
        return factory(*args, **kwargs)
    tensor = factory(*args, **kwargs)
    if tensor.is_cuda:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    return _marked(tensor)


def pin(original: Callable[..., Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if tensor.is_cuda:
        raise RuntimeError(f"cannot pin '{tensor.type()}' only dense CPU tensors can be pinned")
    return original(tensor, *args, **kwargs)


def pinned_copy(tensor: Tensor, device: object = None) -> Tensor:
    copy = internals.host_empty_strided(tensor.size(), tensor.stride(), dtype=tensor.dtype)
    return _marked(copy.copy_(tensor))


def is_pinned(tensor: Tensor, device: object = None) -> bool:
    return hasattr(storage_of(tensor), "is_page_locked")


def _marked(tensor: Tensor) -> Tensor:
    storage = storage_of(tensor)
    storage.is_page_locked = True
    return tensor
