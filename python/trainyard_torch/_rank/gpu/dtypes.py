"""The types that CUDA's kernels refuse, though the CPU's take them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

# Each has the name of its kernel, which the error gives.
_PRODUCTS = {
    **dict.fromkeys(("mm", "addmm", "addbmm"), "addmm_cuda"),
    **dict.fromkeys(("bmm", "baddbmm"), "baddbmm_cuda"),
    **dict.fromkeys(("mv", "addmv"), "addmv_impl_cuda"),
    "dot": "dot",
}
_NORMS = ("native_layer_norm", "native_group_norm")


def rule_for(operator: str) -> Callable[[Sequence[Any]], None] | None:
    """It is given the arguments, with their tensors on the host."""
    if operator in _PRODUCTS:
        return functools.partial(_check_product, _PRODUCTS[operator])
    return _check_norm if operator in _NORMS else None


def _check_product(kernel: str, args: Sequence[Any]) -> None:
    if not args[0].is_floating_point() and not args[0].is_complex():
        raise NotImplementedError(f"\"{kernel}\" not implemented for '{_name(args[0])}'")


def _check_norm(args: Sequence[Any]) -> None:
    """The CPU takes weights in float32 for an input of 16 bits."""
    for each in args[1:]:
        if isinstance(each, Tensor) and each.dtype != args[0].dtype:
            raise RuntimeError(f"expected scalar type {_name(args[0])} but found {_name(each)}")


def _name(tensor: Tensor) -> str:
    return tensor.type().removeprefix("torch.").removesuffix("Tensor")
