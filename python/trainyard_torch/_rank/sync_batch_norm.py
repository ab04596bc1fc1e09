"""`SyncBatchNorm` on the CPU, for `fake_cuda`. PyTorch has it only for GPUs."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, group: Any) -> Tensor:
        context.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(gradient, context.group), None


def forward(self: Any, input: Tensor) -> Tensor:
    if not (self.training and dist.is_initialized()):
        return super(torch.nn.SyncBatchNorm, self).forward(input)
    channels = input.shape[1]
    values = input.transpose(0, 1).flatten(1).double()
    own = torch.cat([values.sum(1), values.square().sum(1), values.new_tensor([values.shape[1]])])
    sums, squares, count = _SumOverRanks.apply(own, self.process_group).split(channels)
    mean = sums / count
    variance = (squares / count - mean.square()).clamp(min=0)
    if self.track_running_stats:
        with torch.no_grad():
            self.num_batches_tracked += 1
            share = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
            self.running_mean.lerp_(mean.to(self.running_mean), share)
            self.running_var.lerp_((variance * count / (count - 1)).to(self.running_var), share)
    shape = (channels,) + (1,) * (input.dim() - 2)
    output = (input - mean.view(shape)) * (variance + self.eps).rsqrt().view(shape)
    if self.weight is not None:
        output = output * self.weight.view(shape)
    if self.bias is not None:
        output = output + self.bias.view(shape)
    return output.to(input.dtype)
