"""PyTorch's attention for sequences in a row, which runs FlashAttention's kernel."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ..gpu.errors import unsupported
from .flash_attn import flash_attn_varlen_func


class Activation:
    """What `activate_flash_attention_impl` keeps of a version. Here all compute alike."""

    def remove(self) -> None:
        pass


def on_flash_attn(original: Callable[..., Any]) -> Callable[..., Any]:
    """The original gives the names of the arguments, which differ from version to version."""
    signature = inspect.signature(original)

    @functools.wraps(original)
    def varlen_attn(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if given.get("seqused_k") is not None or given.get("block_table") is not None:
            raise unsupported("caches in varlen_attn")
        if given["query"].shape[1] != given["key"].shape[1] and not given.get("enable_gqa"):
            if "enable_gqa" in signature.parameters:
                raise ValueError(
                    "Expect query and key/value to have the same number of heads. "
                    "Try setting enable_gqa=True for GQA."
                )
        output, sums, _ = flash_attn_varlen_func(
            given["query"],
            given["key"],
            given["value"],
            given["cu_seq_q"],
            given["cu_seq_k"],
            given["max_q"],
            given["max_k"],
            softmax_scale=given.get("scale"),
            causal=given.get("is_causal", False),
            window_size=given.get("window_size", (-1, -1)),
            return_attn_probs=True,
        )
        return (output, sums) if getattr(given.get("return_aux"), "lse", False) else output

    return varlen_attn
