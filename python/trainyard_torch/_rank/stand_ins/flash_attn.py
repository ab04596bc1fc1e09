"""The main functions of the package `flash_attn`, with the interface of its version 2."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import node
from ..dry import memory, reads
from ..gpu.errors import unsupported
from ..patches.stand_ins import assert_on_gpu
from .attention import attend, attend_without_values

__version__ = "2.8.3"

_NO_WINDOW = (-1, -1)


class _Places(NamedTuple):
    """Where the queries or the keys are, with an entry for each."""

    # A query sees only the keys of its own sequence.
    sequences: Tensor
    # They count back from the sequence's end, at which the causal mask is aligned.
    positions: Tensor


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = _NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Tensors have the shape [batch, position, head, width]."""
    _check(q, k, v, dimensions=4)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    output, sums = _attend(q, k, v, _in_a_row(q), _in_a_row(k), *options)
    return (output, sums, None) if return_attn_probs else output


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = _NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Tensors have the shape [position, head, width], with all sequences in a row."""
    if block_table is not None:
        raise unsupported("flash_attn's paged caches")
    _check(q, k, v, dimensions=3)
    _check_bounds("q", q, cu_seqlens_q, int(max_seqlen_q), len(cu_seqlens_q))
    _check_bounds("k", k, cu_seqlens_k, int(max_seqlen_k), len(cu_seqlens_q))
    queries = _packed(q, cu_seqlens_q)
    keys = _packed(k, cu_seqlens_k)
    if alibi_slopes is not None and alibi_slopes.dim() == 2:
        raise unsupported("ALiBi's slopes for each sequence in flash_attn_varlen_func")
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    output, sums = _attend(q[None], k[None], v[None], queries, keys, *options)
    return (output[0], sums[0], None) if return_attn_probs else output[0]


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_func(*qkv.unbind(2), *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_func(q, *kv.unbind(2), *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(q, k, v, *lengths, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_varlen_func(q, *kv.unbind(1), *args, **kwargs)


def flash_attn_with_kvcache(*args: Any, **kwargs: Any) -> Any:
    """Libraries import this with the others, and only generation calls it."""
    raise unsupported("flash_attn_with_kvcache")


# These are in `flash_attn.bert_padding`.


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input[indices]


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    lengths = kept.sum(-1, dtype=torch.int32)
    indices = kept.flatten().nonzero().flatten()
    bounds = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    used = attention_mask.sum(-1, dtype=torch.int32)
    return hidden_states.flatten(0, 1)[indices], indices, bounds, int(lengths.max()), used


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return padded.index_copy(0, indices, hidden_states).unflatten(0, (batch, seqlen))


def _check(q: Tensor, k: Tensor, v: Tensor, dimensions: int) -> None:
    if not all(each.is_cuda for each in (q, k, v)):
        raise RuntimeError("q, k and v must be on CUDA")
    if q.dtype not in (torch.float16, torch.bfloat16):
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    if not q.dtype == k.dtype == v.dtype:
        raise RuntimeError("query, key and value must have the same dtype")
    fits = q.dim() == k.dim() == dimensions and k.shape == v.shape
    if not fits or (q.shape[:-3], q.shape[-1]) != (k.shape[:-3], k.shape[-1]):
        shapes = ", ".join(str(list(each.shape)) for each in (q, k, v))
        raise RuntimeError(f"q, k and v must have {dimensions} dimensions that fit, not {shapes}")
    if q.shape[-1] > 256:
        raise RuntimeError("FlashAttention forward only supports head dimension at most 256")
    if q.shape[-2] % k.shape[-2]:
        raise RuntimeError("Number of heads in key/value must divide number of heads in query")


def _check_bounds(name: str, tensor: Tensor, bounds: Tensor, longest: int, count: int) -> None:
    if bounds.dtype != torch.int32 or not bounds.is_cuda or not bounds.is_contiguous():
        raise RuntimeError(f"cu_seqlens_{name} must have dtype int32, be contiguous and be on CUDA")
    if bounds.shape != (count,):
        raise RuntimeError(f"cu_seqlens_{name} must have shape (batch_size + 1)")
    # The real kernels trust these values. They start only enough blocks for `longest` rows of each
    # sequence, and leave the rest of the output or of the gradients unwritten.
    lengths = bounds.diff()
    assert_on_gpu(
        (lengths >= 0).all() & ((bounds >= 0) & (bounds <= len(tensor))).all(),
        f"cu_seqlens_{name} must not decrease, and must stay within the {len(tensor)} rows of "
        f"{name}. On a GPU, FlashAttention would use the wrong memory.",
    )
    assert_on_gpu(
        (lengths <= longest).all(),
        f"max_seqlen_{name} is {longest}, but cu_seqlens_{name} has a longer sequence. On a GPU, "
        "FlashAttention can then give wrong outputs or gradients without an error.",
    )


def _in_a_row(tensor: Tensor) -> _Places:
    positions = torch.arange(-tensor.shape[1], 0, device=tensor.device)
    return _Places(torch.zeros_like(positions), positions)


def _packed(tensor: Tensor, bounds: Tensor) -> _Places:
    indices = torch.arange(len(tensor), device=tensor.device)
    # Padding before the first sequence becomes one more, as does that after the last.
    ends = torch.nn.functional.pad(bounds.long(), (0, 1), value=len(tensor))
    sequences = torch.searchsorted(ends, indices, right=True)
    return _Places(sequences, indices - ends[sequences])


def _mean_length(places: _Places) -> float:
    """That of the sequence in which a place lies."""
    if not memory.is_known(places.sequences):
        reads.note("one sequence of all tokens")
        return len(places.sequences)
    lengths = memory.values_of(places.sequences).bincount()
    return float(lengths.square().sum() / lengths.sum().clamp(min=1))


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: _Places,
    keys: _Places,
    dropout: float,
    scale: float | None,
    is_causal: bool,
    window: tuple[int, int],
    softcap: float,
    slopes: Tensor | None,
) -> tuple[Tensor, Tensor]:
    left, right = window[0], 0 if is_causal else window[1]

    if node.is_dry():
        seen = _mean_length(keys) / (2 if right == 0 else 1)
        seen = min(seen, left + right + 1) if min(left, right) >= 0 else seen
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        output, sums = attend_without_values(q, k, v, seen)
        return output.transpose(1, 2), sums

    def change(scores: Tensor, rows: Tensor) -> Tensor:
        ahead = keys.positions - queries.positions[rows, None]
        allowed = keys.sequences == queries.sequences[rows, None]
        if left >= 0:
            allowed &= ahead >= -left
        if right >= 0:
            allowed &= ahead <= right
        if softcap:
            scores = softcap * (scores / softcap).tanh()
        if slopes is not None:
            scores = scores - slopes[..., None, None] * ahead.abs()
        return scores.masked_fill(~allowed, -torch.inf)

    scale = q.shape[-1] ** -0.5 if scale is None else scale
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    output, sums, _ = attend(q, k, v, scale, change, dropout)
    return output.transpose(1, 2).contiguous(), sums
