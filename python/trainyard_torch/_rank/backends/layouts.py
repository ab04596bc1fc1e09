"""How tensors lie in memory. Backends move memory as it is, and never look at strides."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..tensors import describe, is_dense

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def is_contiguous(tensor: Tensor) -> bool:
    """In any of PyTorch's memory formats."""
    if tensor.is_contiguous():
        return True
    return tensor.ndim in _FORMATS and tensor.is_contiguous(memory_format=_FORMATS[tensor.ndim])


def name(tensor: Tensor) -> str:
    """Nothing for a plain contiguous tensor."""
    if tensor.is_contiguous():
        return ""
    if is_contiguous(tensor):
        return str(_FORMATS[tensor.ndim])
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return f"strides={[stride for size, stride in steps if size > 1]}"


def require_contiguous(tensors: Sequence[Tensor]) -> None:
    if not all(map(is_contiguous, tensors)):
        raise ValueError("Tensors must be contiguous")


def common(tensors: Sequence[Tensor], operation: str, backend: str) -> str:
    """The name of the one layout that tensors must have if their memory is moved as it is."""
    if all(tensor.is_contiguous() for tensor in tensors):
        return ""
    names = {name(tensor): tensor for tensor in tensors if tensor.numel()}
    for layout, tensor in names.items():
        if not is_dense(tensor):
            fault = f"{describe(tensor)} with {layout}, which has gaps or overlaps"
            break
    else:
        if len(names) == 1:
            return next(iter(names))
        fault = " and ".join(f"{describe(names[each])} ({each or 'contiguous'})" for each in names)
    raise ValueError(
        f"{operation} was given {fault}. {backend} would scramble the values without an error, so "
        "trainyard refuses the call. Use .contiguous(), and copy any result back."
    )
