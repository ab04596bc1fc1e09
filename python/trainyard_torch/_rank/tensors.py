"""Tensors as bytes, and in words."""

import ctypes
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from . import gpu
from .patches import backends as patches
from .scheduler import Operands


def plain(tensor: Tensor, operation: str) -> Tensor:
    """A view of `tensor` on the CPU that autograd does not see, if its memory can be copied."""
    tensor = patches.without_wrapper(tensor)
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{operation} takes tensors, and was given a {type(tensor).__name__}")
    # Such a subclass may have no memory of its own, as a DTensor or a fake tensor.
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        kind = f"a {type(tensor).__name__}; give it a plain tensor, such as a DTensor's to_local()"
    elif not tensor.is_cpu and not gpu.holds(tensor):
        kind = f"a tensor on the device {tensor.device}"
    elif tensor.layout != torch.strided or tensor.is_nested:
        kind = "a nested tensor" if tensor.is_nested else f"a tensor with layout {tensor.layout}"
    else:
        return tensor.detach() if tensor.is_cpu else gpu.host_view(tensor)
    raise NotImplementedError(f"trainyard does not support {operation} of {kind}")


def parts(tensors: Sequence[Tensor]) -> Operands:
    """Each tensor as a part of its own."""

    def write(memory: memoryview) -> None:
        for tensor, piece in _pieces(tensors, memory):
            if _is_as_in_memory(tensor):
                ctypes.memmove(_address(piece), tensor.data_ptr(), len(piece))
            else:
                viewed(piece, tensor.dtype).view(tensor.shape).copy_(tensor)

    return Operands([tensor.nbytes for tensor in tensors], write)


def one_part(tensors: Sequence[Tensor]) -> Operands:
    """The tensors in a row, as one part."""
    sizes, write = parts(tensors)
    return Operands([sum(sizes)], write)


def fill(tensors: Sequence[Tensor], memory: memoryview) -> None:
    """Like gloo, this does not count as a change in place for autograd's checks."""
    for tensor, piece in _pieces(tensors, memory):
        if _is_as_in_memory(tensor):
            ctypes.memmove(tensor.data_ptr(), _address(piece), len(piece))
        else:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(viewed(piece, tensor.dtype).view(tensor.shape))


def viewed(memory: memoryview, dtype: torch.dtype) -> Tensor:
    """A flat tensor that is this memory, and no copy of it."""
    if not memory:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(memory, dtype=dtype)


def _pieces(tensors: Sequence[Tensor], memory: memoryview) -> Iterator[tuple[Tensor, memoryview]]:
    """Each tensor that is not empty, with its piece of the memory."""
    if len(memory) != sum(tensor.nbytes for tensor in tensors):
        raise RuntimeError(f"{len(memory)} bytes have come for {describe_flat(tensors)}")
    for tensor in tensors:
        if tensor.nbytes:
            _check_memory(tensor)
            yield tensor, memory[: tensor.nbytes]
            memory = memory[tensor.nbytes :]


def _is_as_in_memory(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _address(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _check_memory(tensor: Tensor) -> None:
    """Sharded training frees tensors by shrinking their storage, and leaves their shape."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in steps)
    if tensor.untyped_storage().nbytes() < (last + 1) * tensor.itemsize:
        raise RuntimeError(f"the memory of {describe(tensor)} was freed before its call had ended")


def describe(tensor: Tensor) -> str:
    """`torch.float32[2, 3]`"""
    return f"{tensor.dtype}{list(tensor.shape)}"


def describe_flat(tensors: Sequence[Tensor]) -> str:
    """The type and the numbers of elements. Ranks must agree on those, but not on shapes."""
    sizes = [tensor.numel() for tensor in tensors]
    return f"{tensors[0].dtype}{sizes[:1] if len(set(sizes)) == 1 else sizes}"
