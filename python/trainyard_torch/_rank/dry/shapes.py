"""Kernels of CUDA's for which a dry run makes only the shapes of the results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def rms_norm(
    values: Tensor, shape: Sequence[int], weight: Tensor | None, epsilon: float | None
) -> tuple[Tensor, Tensor]:
    """CUDA's kernel keeps only the factors."""
    rows = (*values.shape[: -len(shape)], *[1] * len(shape))
    wide = torch.promote_types(values.dtype, torch.float32)
    return values.new_empty(values.shape), values.new_empty(rows, dtype=wide)


def rms_norm_backward(
    gradient: Tensor, values: Tensor, shape: Any, factors: Tensor, weight: Any, wanted: Any
) -> tuple[Tensor | None, Tensor | None]:
    return (
        values.new_empty(values.shape) if wanted[0] else None,
        torch.empty_like(weight) if wanted[1] else None,
    )


def grouped_product(
    left: Tensor, right: Tensor, offsets: Tensor | None = None, bias: Any = None, dtype: Any = None
) -> Tensor:
    """The kernel for "meta" takes only 16 bits, where CUDA's falls back on a loop."""
    if left.dtype != right.dtype:
        raise RuntimeError(
            f"expected mat1 and mat2 to have the same dtype, but got: {left.dtype} != {right.dtype}"
        )
    if left.shape[-1] != right.shape[-2]:
        raise RuntimeError("contraction dimension of mat_a and mat_b must match")
    groups = [len(left if offsets is None else offsets)] * (left.dim() == right.dim())
    return left.new_empty(*groups, left.shape[-2], right.shape[-1], dtype=dtype)
