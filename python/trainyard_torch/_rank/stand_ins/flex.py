"""FlexAttention's kernel. PyTorch's own checks of the arguments come before it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import node
from ..dry import memory, reads
from ..patches import stand_ins as patches
from .attention import attend, attend_without_values


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: tuple[Any, ...],
    scale: float,
    kernel_options: object,
) -> tuple[Tensor, Tensor, Tensor]:
    """As the compiled kernel does, it skips the blocks that the mask does not list, and asks
    `mask_mod` only in those that are not full. Its statistics are logarithms to the base 2."""
    device = query.device
    if torch.is_autocast_enabled(device.type) and query.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device.type)
        query, key, value = (tensor.to(dtype) for tensor in (query, key, value))
    if node.is_dry() and query.is_cuda:
        output, sums = attend_without_values(query, key, value, _keys_per_query(block_mask, key))
        # A tensor that `score_mod` uses, such as a learned bias, has to get a gradient.
        first = torch.zeros(1, dtype=torch.int64, device=device)
        with patches.indexing_under_vmap():
            score = patches.for_all_scores(score_mod)(query.new_zeros(1, 1, 1, 1), *[first] * 4)
        output = output + 0 * score.to(output.dtype) if score.requires_grad else output
        return output, sums, sums.detach()
    batches, heads, columns = (
        torch.arange(size, device=device) for size in (*query.shape[:2], key.shape[2])
    )
    *_, block_rows, block_columns, mask_mod = block_mask
    blocks = torch.arange(math.ceil(key.shape[2] / block_columns), device=device)
    partial = _listed(block_mask[2], block_mask[3], blocks)
    full = _listed(block_mask[4], block_mask[5], blocks) if block_mask[4] is not None else None

    def change(scores: Tensor, rows: Tensor) -> Tensor:
        def spread(of_blocks: Tensor) -> Tensor:
            return of_blocks[..., rows // block_rows, :][..., columns // block_columns]

        with patches.indexing_under_vmap():
            scores = patches.for_all_scores(score_mod)(scores, batches, heads, rows, columns)
            allowed = patches.for_all_places(mask_mod)(batches, heads, rows, columns)
        allowed = allowed & spread(partial)
        return torch.where(allowed if full is None else allowed | spread(full), scores, -torch.inf)

    output, sums, highest = attend(query, key, value, scale, change)
    # The kernel's output has the layout of its query, on which programs rely for their views.
    if query.stride(1) < query.stride(2):
        output = output.transpose(1, 2).contiguous().transpose(1, 2)
    return output, sums / math.log(2), highest / math.log(2)


def _keys_per_query(block_mask: tuple[Any, ...], key: Tensor) -> float:
    counts = [each for each in (block_mask[2], block_mask[4]) if each is not None]
    if all(map(memory.is_known, counts)):
        return sum(float(memory.values_of(each).float().mean()) for each in counts) * block_mask[-2]
    reads.note("a causal mask")
    return key.shape[2] / 2


def _listed(counts: Tensor, indices: Tensor, blocks: Tensor) -> Tensor:
    """For each row of blocks, which `blocks` are among the first `counts` of its `indices`."""
    is_used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    return ((indices[..., None] == blocks) & is_used[..., None]).any(-2)
