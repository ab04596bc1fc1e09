"""Sees the forward passes of data-parallel models, and tells the checks of them."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .. import preemption, recording, scheduler
from ..backends.world import compact
from . import replicas, same_data, steps


def note_ddp(ddp: DistributedDataParallel, *inputs: object, **named: object) -> None:
    preemption.pass_point()
    if torch.is_grad_enabled():
        replicas.note_forward(ddp)
    if _is_training(ddp.module):
        members = compact(dist.get_process_group_ranks(ddp.process_group))
        same_data.note_forward((inputs, named), members)
        recording.note_inputs((inputs, named))


def note_fsdp(root: nn.Module, inputs: object) -> None:
    preemption.pass_point()
    if _is_training(root):
        same_data.note_forward(inputs)
        recording.note_inputs(inputs)


def _is_training(module: nn.Module) -> bool:
    # After a validation, Lightning leaves FSDP's wrapper in `eval` mode.
    is_training = torch.is_grad_enabled() and any(each.training for each in module.modules())
    rank = scheduler.current()
    rank.progress = rank.progress._replace(is_evaluating=not is_training)
    if is_training:
        steps.before_forward()
    return is_training
