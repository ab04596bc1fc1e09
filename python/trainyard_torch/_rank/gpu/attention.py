"""Attention on the simulated GPU.

It runs under the names of CUDA's fused kernels, as DTensor's rules and selective checkpointing go
by those. Like them, it keeps no scores for the backward pass.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import node
from ..patches import gpu_internals as internals

Gradients = tuple[Tensor | None, ...]


def choose_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """This is `scaled_dot_product_attention`."""
    enabled = torch.backends.cuda
    has_flash = _has_flash(query, attn_mask)
    has_other = _has_efficient(query) or _has_cudnn(query)
    if not (has_flash or has_other or enabled.math_sdp_enabled()):
        raise RuntimeError("No available kernel. Aborting execution.")

    bias = attn_mask
    if bias is not None and bias.dtype == torch.bool:
        bias = torch.zeros_like(bias, dtype=query.dtype).masked_fill(~bias, -math.inf)
    # The CPU's fused kernel also takes float64, and this gives its bits.
    is_fused = has_flash or has_other or query.dtype == torch.float64
    if not (is_fused and _suits_the_cpu(query, key, value, bias, enable_gqa)):
        options = {"scale": scale, "enable_gqa": enable_gqa}
        inputs = query, key, value, bias
        return internals.plain_attention(*inputs, dropout_p, is_causal, **options)[0]
    if has_flash:
        return internals.flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if bias is not None:
        bias = bias.expand(*query.shape[:3], key.shape[2])
    inputs = query, key, value, bias
    return internals.efficient_attention(*inputs, True, dropout_p, is_causal, scale=scale)[0]


def _is_half(query: Tensor) -> bool:
    return query.dim() == 4 and query.dtype in (torch.float16, torch.bfloat16)


def _has_flash(query: Tensor, mask: Tensor | None) -> bool:
    return torch.backends.cuda.flash_sdp_enabled() and _is_half(query) and mask is None


def _has_efficient(query: Tensor) -> bool:
    is_single = query.dim() == 4 and query.dtype == torch.float32
    return torch.backends.cuda.mem_efficient_sdp_enabled() and (_is_half(query) or is_single)


def _has_cudnn(query: Tensor) -> bool:
    return torch.backends.cuda.cudnn_sdp_enabled() and _is_half(query)


def can_use_flash(params: Any, debug: bool = False) -> bool:
    return params.query.is_cuda and _has_flash(params.query, params.attn_mask)


def can_use_efficient(params: Any, debug: bool = False) -> bool:
    return params.query.is_cuda and _has_efficient(params.query)


def can_use_cudnn(params: Any, debug: bool = False) -> bool:
    return params.query.is_cuda and _has_cudnn(params.query)


def _suits_the_cpu(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, enable_gqa: bool
) -> bool:
    """The CPU's fused kernel checks little, so all that is odd or wrong takes the plain formula."""
    for each in (query, key, value):
        if each.dim() != 4 or each.stride(3) != 1 or each.dtype != query.dtype or not each.numel():
            return False
    batch, heads, _, width = query.shape
    has_heads = heads % key.shape[1] == 0 if enable_gqa else heads == key.shape[1]
    if not has_heads or key.shape[:3] != value.shape[:3] or key.shape[::3] != (batch, width):
        return False
    # A dry run needs only the shapes of what CUDA's kernels would give.
    return node.is_dry() or value.shape[3] == width and (bias is None or not bias.requires_grad)


# The rest is given tensors on the host, in the order of the schemas of CUDA's kernels.


def flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    **options: Any,
) -> tuple[Any, ...]:
    output, sums, *state = efficient(query, key, value, None, True, dropout, is_causal, **options)
    return output, sums, None, None, query.shape[2], key.shape[2], *state, query.new_empty(0)


def flash_backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any
) -> Gradients:
    output, sums, _, _, _, _, dropout, is_causal, seed, offset = rest
    saved = query, key, value, None, output, sums, seed, offset
    return efficient_backward(gradient, *saved, dropout, (), is_causal, **options)[:3]


def efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    needs_sums: bool,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    generator: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, the logarithms of the softmax's sums, and the state that repeats the dropout."""
    if query.is_meta:
        return _shapes_of_results(query, value)
    seed = torch.tensor(generator.initial_seed(), device="cpu")
    output, sums = internals.host_attention(
        query, key, value, 0.0, is_causal, attn_mask=bias, scale=scale
    )
    if dropout:
        weights = _weights(query, key, bias, sums, is_causal, scale)
        output.copy_(weights * _kept(weights, dropout, seed) @ _for_each_head(value, weights))
    return output, sums, seed, torch.zeros_like(seed)


def efficient_backward(
    gradient: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    output: Tensor,
    sums: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout: float,
    wanted: Sequence[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Gradients:
    if gradient is None:
        return None, None, None, None
    if query.is_meta:
        has_bias = bias is not None and wanted and wanted[3]
        return *map(_in_rows, (query, key, value)), torch.empty_like(bias) if has_bias else None
    if not dropout:
        saved = query, key, value, output, sums
        of_query, of_key, of_value = internals.host_attention_backward(
            gradient, *saved, 0.0, is_causal, attn_mask=bias, scale=scale
        )
        return of_query, of_key, of_value, None
    weights = _weights(query, key, bias, sums, is_causal, scale)
    kept = _kept(weights, dropout, seed)
    gradient = gradient.to(weights.dtype)
    of_weights = gradient @ _for_each_head(value, weights).mT * kept
    of_scores = weights * (of_weights - (gradient * output).sum(-1, keepdim=True))
    of_scores *= _scale(query, scale)
    return (
        (of_scores @ _for_each_head(key, weights)).to(query.dtype),
        _for_each_group(of_scores.mT @ query.to(weights.dtype), key),
        _for_each_group((weights * kept).mT @ gradient, value),
        None,
    )


def _shapes_of_results(query: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    output = _in_rows(query.new_empty(*query.shape[:3], value.shape[3]))
    sums = query.new_empty(query.shape[:3], dtype=torch.promote_types(query.dtype, torch.float32))
    return output, sums, *(query.new_empty((), dtype=torch.int64) for _ in range(2))


def _in_rows(like: Tensor) -> Tensor:
    """The kernels keep all heads of a position together."""
    return like.new_empty(like.transpose(1, 2).shape).transpose(1, 2)


def _scale(query: Tensor, scale: float | None) -> float:
    return query.shape[-1] ** -0.5 if scale is None else scale


def _weights(
    query: Tensor,
    key: Tensor,
    bias: Tensor | None,
    sums: Tensor,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    scores = query.to(sums.dtype) @ _for_each_head(key, sums).mT * _scale(query, scale)
    weights = (scores - sums[..., None] + (0 if bias is None else bias)).exp()
    return weights.tril() if is_causal else weights


def _kept(weights: Tensor, dropout: float, seed: Tensor) -> Tensor:
    """What each weight is multiplied by."""
    generator = internals.HostGenerator().manual_seed(int(seed))
    kept = weights.new_empty(weights.shape).bernoulli_(1 - dropout, generator=generator)
    return kept / (1 - dropout) if dropout < 1 else kept


def _for_each_head(shared: Tensor, like: Tensor) -> Tensor:
    """Keys or values, which a group of heads may share, with the heads and the type of `like`."""
    return shared.to(like.dtype).repeat_interleave(like.shape[1] // shared.shape[1], 1)


def _for_each_group(gradient: Tensor, shared: Tensor) -> Tensor:
    return gradient.unflatten(1, (shared.shape[1], -1)).sum(2).to(shared.dtype)
