"""Tensors as bytes, and in words."""

import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._native import digest_memory
from . import gpu, node
from .dry import memory as dry
from .patches import backends as patches
from .pending import Land, Operands


class Landing(NamedTuple):
    """Where a call's result goes, and how."""

    tensors: Sequence[Tensor]
    land: Land


def plain(tensor: Tensor, operation: str) -> Tensor:
    """A view of `tensor` on the CPU that autograd does not see, if its memory can be copied."""
    tensor = patches.without_wrapper(tensor)
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{operation} takes tensors, and was given a {type(tensor).__name__}")
    if kind := _obstacle(tensor):
        raise NotImplementedError(f"trainyard does not support {operation} of {kind}")
    return _on_host(tensor)


def digest(tensor: Tensor) -> int | None:
    """A hash of a tensor's values, or None if they cannot be read."""
    if _obstacle(tensor) or tensor.is_quantized or _is_freed(tensor):
        return None
    if node.is_dry():
        if not dry.is_known(tensor):
            return None
        tensor = dry.values_of(tensor)
    if not is_dense(tensor):
        tensor = _on_host(tensor).contiguous()
    address = tensor.data_ptr() if tensor.is_cpu else gpu.host_address(tensor)
    return digest_memory(address, tensor.nbytes)


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill a piece of memory in some order, with no gap and no overlap."""
    if tensor.is_contiguous():
        return True
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride)[::-1]).is_contiguous()


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.is_cpu else gpu.host_view(tensor)


def _is_dry_view(tensor: Tensor) -> bool:
    return tensor.is_meta and hasattr(tensor.untyped_storage(), "memory")


def _obstacle(tensor: Tensor) -> str:
    """What kind of tensor it is, if its memory cannot be copied."""
    # Such a subclass may have no memory of its own, as a DTensor or a fake tensor.
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"a {type(tensor).__name__}; give it a plain tensor, such as a DTensor's to_local()"
    if not tensor.is_cpu and not gpu.holds(tensor) and not _is_dry_view(tensor):
        return f"a tensor on the device {tensor.device}"
    if tensor.is_nested:
        return "a nested tensor"
    return "" if tensor.layout == torch.strided else f"a tensor with layout {tensor.layout}"


def parts(tensors: Sequence[Tensor]) -> Operands:
    """Each tensor as a part of its own."""

    def write(memory: memoryview) -> None:
        for tensor, piece in _pieces(tensors, memory):
            if _is_as_in_memory(tensor):
                ctypes.memmove(_address(piece), tensor.data_ptr(), len(piece))
            else:
                viewed(piece, tensor.dtype).view(tensor.shape).copy_(tensor)

    return Operands([tensor.nbytes for tensor in tensors], write, tensors)


def one_part(tensors: Sequence[Tensor]) -> Operands:
    """The tensors in a row, as one part."""
    sizes, write, _ = parts(tensors)
    return Operands([sum(sizes)], write, tensors)


def into(tensors: Sequence[Tensor]) -> Landing:
    return Landing(tensors, functools.partial(fill, tensors))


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
            if _is_freed(tensor):
                what = describe(tensor)
                raise RuntimeError(f"the memory of {what} was freed before its call had ended")
            yield dry.values_of(tensor) if tensor.is_meta else tensor, memory[: tensor.nbytes]
            memory = memory[tensor.nbytes :]


def _is_as_in_memory(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _address(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _is_freed(tensor: Tensor) -> bool:
    """Sharded training frees tensors by shrinking their storage, and leaves their shape."""
    length = tensor.numel()
    if length and not tensor.is_contiguous():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        length = 1 + sum((size - 1) * stride for size, stride in steps)
    end = (tensor.storage_offset() + length) * tensor.itemsize
    return length > 0 and tensor.untyped_storage().nbytes() < end


def describe(tensor: Tensor) -> str:
    """`torch.float32[2, 3]`"""
    return f"{tensor.dtype}{list(tensor.shape)}"


def describe_flat(tensors: Sequence[Tensor]) -> str:
    """The type and the numbers of elements. Ranks must agree on those, but not on shapes."""
    sizes = [tensor.numel() for tensor in tensors]
    return f"{tensors[0].dtype}{sizes[:1] if len(set(sizes)) == 1 else sizes}"
