"""The kernels of `SyncBatchNorm`, which PyTorch has only for GPUs, for tensors on the host.

A `scale` is the inverse of a channel's standard deviation.
"""

import torch
from torch import Tensor


def statistics(values: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The mean and the scale of one rank's batch."""
    variance, mean = torch.var_mean(_widened(values), _other_dimensions(values), correction=0)
    return mean, (variance + epsilon).rsqrt()


def combine_statistics(
    values: Tensor,
    means: Tensor,
    scales: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: float,
    epsilon: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """Those of all ranks together, from a row for each."""
    total = counts.double().sum()
    shares = counts.double()[:, None] / total
    mean = (shares * means).sum(0)
    variance = (shares * (scales.double() ** -2 - epsilon + (means - mean).square())).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean.to(running_mean), momentum)
    if running_variance is not None:
        running_variance.lerp_((variance * total / (total - 1)).to(running_variance), momentum)
    dtype = torch.promote_types(values.dtype, torch.float32)
    return mean.to(dtype), (variance + epsilon).rsqrt().to(dtype)


def normalize(
    values: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    scale: Tensor,
    epsilon: float,
) -> Tensor:
    factor = scale if weight is None else scale * weight
    output = (values - _spread(mean, values)) * _spread(factor, values)
    return (output if bias is None else output + _spread(bias, values)).to(values.dtype)


def sum_gradients(
    gradient: Tensor,
    values: Tensor,
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    *wanted: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The two sums that ranks exchange, and the gradients of the weight and the bias."""
    dimensions = _other_dimensions(values)
    plain = _widened(gradient).sum(dimensions)
    centered = (gradient * (values - _spread(mean, values))).sum(dimensions)
    dtype = plain.dtype if weight is None else weight.dtype
    return plain, centered, (centered * scale).to(dtype), plain.to(dtype, copy=True)


def input_gradient(
    gradient: Tensor,
    values: Tensor,
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    plain: Tensor,
    centered: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    slope = _spread(centered * scale.square() / total, values)
    remainder = gradient - _spread(plain / total, values) - (values - _spread(mean, values)) * slope
    factor = scale if weight is None else scale * weight
    return (remainder * _spread(factor, values)).to(values.dtype)


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _other_dimensions(values: Tensor) -> list[int]:
    return [0, *range(2, values.dim())]


def _spread(of_channels: Tensor, values: Tensor) -> Tensor:
    return of_channels.view(-1, *[1] * (values.dim() - 2))
