"""The errors that a real kernel raises, and that PyTorch's kernel for "meta" lets pass."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..gpu.kernels import is_mask
from . import memory

# These arguments must have one type.
_OF_ONE_TYPE = {
    **dict.fromkeys(("mm", "bmm"), ("self", "mat2")),
    "addmm": ("mat1", "mat2", "self"),
    **dict.fromkeys(("baddbmm", "addbmm"), ("batch1", "batch2", "self")),
    "mv": ("self", "vec"),
    "addmv": ("mat", "vec", "self"),
    "convolution": ("input", "weight", "bias"),
    **dict.fromkeys(("index_put", "index_put_impl"), ("self", "values")),
    **dict.fromkeys(("index_add", "index_copy", "masked_scatter"), ("self", "source")),
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce"), ("self", "src")),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), ("self", "weight")),
}
_LOSSES = ("nll_loss_forward", "nll_loss2d_forward")
_WITH_LISTS = ("index", "index_put", "index_put_impl")
_ALONG_ONE_AXIS = "index_select gather scatter scatter_add scatter_reduce index_add index_copy"
INDEXING = frozenset(("embedding", *_LOSSES, *_WITH_LISTS, *_ALONG_ONE_AXIS.split()))
# The plans of these depend on their number, which may not fit their type.
FILLING = ("fill", "masked_fill")


def check_types_and_shapes(name: str, named: dict[str, Any]) -> None:
    """`named` has an operator's arguments, with their tensors on "meta"."""
    alike = _OF_ONE_TYPE.get(name, ())[: 2 if "out_dtype" in named else None]
    dtypes = {each: named[each].dtype for each in alike if isinstance(named.get(each), Tensor)}
    if len(set(dtypes.values())) > 1:
        found = " and ".join(map(str, dtypes.values()))
        raise RuntimeError(
            f"{' and '.join(dtypes)} must have the same dtype in {name}, but got {found}"
        )
    if name in _LOSSES and named["target"].dtype not in (torch.int64, torch.uint8):
        raise RuntimeError(f"expected scalar type Long but found {named['target'].dtype}")
    if name in FILLING and not isinstance(named["value"], Tensor):
        torch.empty(2, dtype=named["self"].dtype, device="cpu").masked_fill_(
            torch.ones(2, dtype=torch.bool, device="cpu"), named["value"]
        )
    if name.startswith("index_put") and not any(map(is_mask, named["indices"])):
        named["values"].expand(torch.ops.aten.index(named["self"], named["indices"]).shape)


def check_indices(name: str, args: Sequence[Any]) -> None:
    """Indices may be known, though what they index is not. A GPU has a device-side assert."""
    for indices, least, size in _indices(name, args):
        if indices.numel() and memory.is_known(indices):
            values = memory.values_of(indices).long()
            is_wrong = (values < least) | (values >= size)
            if name in _LOSSES:
                is_wrong &= values != args[4]
            if is_wrong.any():
                wrong = int(values[is_wrong][0])
                raise IndexError(
                    f"index out of range in {name}: {wrong} is not from {least} to {size - 1}"
                )


def _indices(name: str, args: Sequence[Any]) -> Iterator[tuple[Tensor, int, int]]:
    """Each tensor of indices, with their least value and the size of their axis."""
    shape = args[0].shape or (1,)
    if name == "embedding":
        yield args[1], 0, shape[0]
    elif name in _LOSSES:
        yield args[1], 0, shape[min(1, len(shape) - 1)]
    elif name not in _WITH_LISTS:
        yield args[2], 0, shape[args[1]]
    elif not any(map(is_mask, args[1])):
        for indices, size in zip(args[1], shape, strict=False):
            if indices is not None:
                yield indices, -size, size
