"""Tensors as bytes, and in words."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from . import patches


def plain(tensor: Tensor, operation: str) -> Tensor:
    """A view of `tensor` that autograd does not see, if it is one whose memory can be copied."""
    tensor = patches.without_wrapper(tensor)
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{operation} takes tensors, and was given a {type(tensor).__name__}")
    # Such a subclass may have no memory of its own, as a DTensor or a fake tensor.
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        kind = f"a {type(tensor).__name__}; give it a plain tensor, such as a DTensor's to_local()"
    elif tensor.device.type != "cpu":
        kind = f"a tensor on the device {tensor.device}; ranks compute on the processor"
    elif tensor.layout != torch.strided or tensor.is_nested:
        kind = "a nested tensor" if tensor.is_nested else f"a tensor with layout {tensor.layout}"
    else:
        return tensor.detach()
    raise NotImplementedError(f"trainyard does not support {operation} of {kind}")


def to_bytes(tensor: Tensor) -> bytes:
    _check_memory(tensor)
    tensor = tensor.resolve_conj().resolve_neg().contiguous()
    # `ctypes.string_at` would stop at 2 GiB.
    return bytes((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


def fill(tensor: Tensor, data: bytes) -> None:
    """Like gloo, this does not count as a change in place for autograd's checks."""
    if len(data) != tensor.nbytes:
        raise RuntimeError(f"{len(data)} bytes have come for {describe(tensor)}")
    _check_memory(tensor)
    if tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
        ctypes.memmove(tensor.data_ptr(), data, len(data))
    else:
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(from_bytes(data, tensor.dtype).view(tensor.shape))


def from_bytes(data: bytes, dtype: torch.dtype) -> Tensor:
    tensor = torch.empty(len(data) // dtype.itemsize, dtype=dtype, device="cpu")
    fill(tensor, data)
    return tensor


def _check_memory(tensor: Tensor) -> None:
    """Sharded training frees tensors by shrinking their storage, and leaves their shape."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in steps)
    if tensor.numel() and tensor.untyped_storage().nbytes() < (last + 1) * tensor.itemsize:
        raise RuntimeError(f"the memory of {describe(tensor)} was freed before its call had ended")


def describe(tensor: Tensor) -> str:
    """`torch.float32[2, 3]`"""
    return f"{tensor.dtype}{list(tensor.shape)}"


def describe_flat(tensors: Sequence[Tensor]) -> str:
    """The type and the numbers of elements. Ranks must agree on those, but not on shapes."""
    sizes = [tensor.numel() for tensor in tensors]
    return f"{tensors[0].dtype}{sizes[:1] if len(set(sizes)) == 1 else sizes}"
