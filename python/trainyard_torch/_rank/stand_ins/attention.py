"""Attention by its formula, for any change to the scores. Autograd gives its backward pass."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..patches import gpu_internals as internals

# Like a fused kernel, it never holds all scores: only those of so many queries at a time.
_ROWS = 256

# It is given scores of the shape [batch, head, query, key], and the indices of those queries.
Change = Callable[[Tensor, Tensor], Tensor]


def attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float, change: Change, dropout: float = 0.0
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and for each query the logarithm of the softmax's sum and the highest score.

    Tensors have the shape [batch, head, position, width], and heads may share keys and values. A
    query whose scores are all minus infinity gets zeros.
    """
    wide = torch.promote_types(query.dtype, torch.float32)

    def for_each_head(shared: Tensor) -> Tensor:
        return shared.to(wide).repeat_interleave(query.shape[1] // shared.shape[1], 1)

    def some_rows(queries: Tensor, key: Tensor, value: Tensor, rows: Tensor) -> tuple[Tensor, ...]:
        scores = change(queries.to(wide) @ for_each_head(key).mT * scale, rows).to(wide)
        highest = scores.detach().amax(-1, keepdim=True)
        is_empty = highest == -torch.inf
        scores = scores.masked_fill(is_empty, 0)
        sums = scores.logsumexp(-1, keepdim=True)
        weights = (scores - sums).exp().masked_fill(is_empty, 0)
        output = torch.nn.functional.dropout(weights, dropout) @ for_each_head(value)
        return output.to(query.dtype), sums.masked_fill(is_empty, -torch.inf), highest

    indices = torch.arange(query.shape[2], device=query.device)
    pieces = []
    with torch.autocast(query.device.type, enabled=False):
        for queries, rows in zip(query.split(_ROWS, 2), indices.split(_ROWS), strict=True):
            inputs = queries, key, value, rows
            if torch.is_grad_enabled():
                options = {"use_reentrant": False, "preserve_rng_state": dropout > 0}
                pieces.append(checkpoint(some_rows, *inputs, **options))
            else:
                pieces.append(some_rows(*inputs))
    output, sums, highest = (torch.cat(each, 2) for each in zip(*pieces, strict=True))
    return output, sums.squeeze(-1), highest.squeeze(-1)


def attend_without_values(
    query: Tensor, key: Tensor, value: Tensor, keys_per_query: float
) -> tuple[Tensor, Tensor]:
    """For a dry run: the time and the memory of a fused kernel whose mask leaves so many keys."""
    seen = max(1, min(round(keys_per_query), key.shape[2]))
    with torch.autocast(query.device.type, enabled=False):
        return internals.flash_attention(query, key[:, :, :seen], value[:, :, :seen])[:2]
