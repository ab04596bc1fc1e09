"""CUDA's autocast, which differs from the CPU's in softmax, the norms, sums and much else."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..patches import gpu_internals as internals

# The policies are those of ATen/autocast_mode.h. All other operators that have one run in float32.
_LOWER = """addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc
    conv_transpose1d conv_transpose2d conv_transpose3d convolution cudnn_convolution
    cudnn_convolution_transpose einsum gru_cell linalg_multi_dot linalg_vecdot linear lstm_cell
    matmul mm mv prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
    scaled_dot_product_flash_attention thnn_fused_gru_cell thnn_fused_lstm_cell""".split()
_WIDEST = """addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot
    vdot""".split()

# A weight is cast once in a region, so its gradients are summed in the lower precision.
_cast_weights: dict[int, tuple[Tensor, Tensor]] = {}


def run(overload: Callable[..., Any], name: str, args: Sequence[Any], kwargs: Any) -> Any:
    name = name.partition(".")[0].lstrip("_")
    if name == "binary_cross_entropy":
        raise RuntimeError(
            "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast."
            "\nUse binary_cross_entropy_with_logits or torch.nn.BCEWithLogitsLoss."
        )
    is_lowered = name in _LOWER
    if name in _WIDEST:
        is_lowered = not any(_is_eligible(each) and each.dtype == torch.float32 for each in args)
    dtype = torch.get_autocast_dtype("cuda") if is_lowered else torch.float32
    with internals.without_autocast():
        return overload(*[_cast(each, dtype) for each in args], **kwargs)


def _is_eligible(value: Any) -> bool:
    is_on_gpu = isinstance(value, Tensor) and value.is_cuda
    return is_on_gpu and value.is_floating_point() and value.dtype != torch.float64


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list):
        return [_cast(each, dtype) for each in value]
    if not _is_eligible(value) or value.dtype == dtype:
        return value
    is_weight = value.requires_grad and value.is_leaf and not internals.is_view(value)
    is_cached = torch.is_autocast_cache_enabled() and torch.is_grad_enabled()
    if not (is_weight and is_cached and value.dtype == torch.float32):
        return value.to(dtype)
    if id(value) not in _cast_weights or _cast_weights[id(value)][1].dtype != dtype:
        _cast_weights[id(value)] = value, value.to(dtype)
    return _cast_weights[id(value)][1]


def switching_the_backend_too(set_enabled: Callable[..., None]) -> Callable[..., None]:
    def set_both(*args: Any) -> None:
        set_enabled(*args)
        set_enabled(internals.BACKEND, torch.is_autocast_enabled("cuda"))

    return set_both


def clearing_our_cache_too(clear: Callable[[], None]) -> Callable[[], None]:
    def clear_both() -> None:
        clear()
        _cast_weights.clear()

    return clear_both
