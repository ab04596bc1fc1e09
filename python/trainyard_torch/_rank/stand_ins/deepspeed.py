"""DeepSpeed's Adam, which it would compile for CUDA when a run starts."""

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..gpu.errors import unsupported


def loading(original: Callable[..., Any]) -> Callable[..., Any]:
    """For the method that compiles one of DeepSpeed's extensions."""

    def load(builder: Any, verbose: bool = False) -> Any:
        if builder.name == "fused_adam":
            return types.SimpleNamespace(multi_tensor_adam=_multi_tensor_adam)
        if builder.name == "cpu_adam":
            return _HostAdam()
        if hasattr(builder, "nvcc_args"):
            raise unsupported(f"DeepSpeed's extension {builder.name}, which is compiled for CUDA")
        return original(builder, verbose)

    return load


def cuda_version(name: str = "") -> tuple[int, ...]:
    return tuple(int(number) for number in torch.version.cuda.split(".")[:2])


def _multi_tensor_adam(
    chunk_size: int, overflow: Tensor, lists: Sequence[Sequence[Tensor]], *settings: Any
) -> None:
    for gradient, parameter, mean, square in zip(*lists, strict=True):
        if not parameter.is_cuda:
            raise RuntimeError("expected input to be on cuda")
        _adam(parameter, gradient, mean, square, *settings)


class _HostAdam:
    """The extension for optimizers that are offloaded to the CPU."""

    def __init__(self) -> None:
        self._decouples: dict[int, bool] = {}

    def create_adam(self, optimizer: int, *settings: Any) -> None:
        self._decouples[optimizer] = settings[5]

    def destroy_adam(self, optimizer: int) -> None:
        self._decouples.pop(optimizer, None)

    def adam_copy_supported(self) -> bool:
        """DeepSpeed then takes the path that needs only `adam_update`."""
        return False

    adam_grad_scale_supported = adam_copy_supported

    def adam_update(self, optimizer: int, step: int, *rest: Any) -> None:
        rate, beta1, beta2, epsilon, decay, corrects_bias, parameter, gradient, mean, square = rest
        settings = rate, beta1, beta2, epsilon, step, self._decouples[optimizer], corrects_bias
        _adam(parameter, gradient, mean, square, *settings, decay)


@torch.no_grad()
def _adam(
    parameter: Tensor,
    gradient: Tensor,
    mean: Tensor,
    square: Tensor,
    rate: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int,
    decouples_decay: bool,
    corrects_bias: bool,
    decay: float,
) -> None:
    """Like the kernels, it computes in `float32` whatever the tensors' type."""
    weights = parameter.float()
    gradient = gradient.float() if decouples_decay else gradient.float() + decay * weights
    new_mean = beta1 * mean.float() + (1 - beta1) * gradient
    new_square = beta2 * square.float() + (1 - beta2) * gradient * gradient
    mean.copy_(new_mean)
    square.copy_(new_square)
    if corrects_bias:
        new_mean /= 1 - beta1**step
        new_square /= 1 - beta2**step
    update = new_mean / (new_square.sqrt() + epsilon)
    parameter.data.copy_(weights - rate * (update + decay * weights if decouples_decay else update))
