"""CUDA's rules on which devices a kernel's tensors may be."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from ..patches.gpu_internals import Operator

# These arguments may be on the CPU whatever their size.
_MAY_BE_ON_CPU = {
    "bernoulli": ("p",),
    **dict.fromkeys(("fused_adagrad", "fused_adam", "fused_adamw", "fused_sgd"), ("lr",)),
    "ctc_loss": ("input_lengths", "target_lengths"),
    "ctc_loss_backward": ("input_lengths", "target_lengths"),
}
_INDEXING = ("index", "unsafe_index", "index_put", "unsafe_index_put", "index_put_impl")
# These take no tensor of the CPU as a number, though it may have no dimensions.
_TAKE_NO_NUMBERS = """embedding index_select gather scatter scatter_add index_add index_copy take
    nll_loss_forward binary_cross_entropy equal""".split()
# CUDA runs these as it does pointwise operators.
_LIKE_POINTWISE = (*_INDEXING, "mse_loss", "smooth_l1_loss", "huber_loss")


def check(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """For a call whose tensors are on several devices."""
    if operator.name in ("copy", "fill"):
        return
    given = dict(zip(operator.arguments, args, strict=False)) | kwargs
    if operator.name in _INDEXING:
        _check_indices(given["self"], given.pop("indices"))
        if isinstance(given.get("values"), Tensor) and not given["values"].dim():
            del given["values"]
    for name in _MAY_BE_ON_CPU.get(operator.name, ()):
        given.pop(name, None)

    first = None
    for name, tensor in _tensors_that_count(operator, given):
        first = first or tensor.device
        if tensor.device == first:
            continue
        found = f"found at least two devices, {first} and {tensor.device}!"
        if not operator.is_pointwise and operator.name not in _LIKE_POINTWISE:
            found = (
                f"got {name} is on {tensor.device}, different from other tensors on {first} "
                f"(when checking argument in method wrapper_CUDA__{operator.name})"
            )
        raise RuntimeError(f"Expected all tensors to be on the same device, but {found}")


def _check_indices(tensor: Tensor, indices: Sequence[Tensor | None]) -> None:
    for index in indices:
        if index is not None and not index.is_cpu and index.device != tensor.device:
            raise RuntimeError(
                "indices should be either on cpu or on the same device as the indexed tensor "
                f"({tensor.device})"
            )


def _tensors_that_count(operator: Operator, given: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """A kernel takes a tensor of the CPU without dimensions as a number, if it only reads it."""
    for name, value in given.items():
        if isinstance(value, list):
            yield from ((name, each) for each in value if isinstance(each, Tensor))
        elif isinstance(value, Tensor):
            may_be_number = name not in operator.written and operator.name not in _TAKE_NO_NUMBERS
            if not value.is_cpu or value.dim() or not may_be_number:
                yield name, value
