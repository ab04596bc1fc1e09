"""Sees the steps of all optimizers, and tells the checks of them.

A step of the job may take several optimizers. The next begins when one of them steps again.
"""

import inspect
import weakref
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .. import measuring, preemption, recording, scheduler
from ..gpu import holders
from ..gpu.allocator import allocators
from ..patches import training as patches
from . import in_flight, loaders, replicas, same_data, same_order

# PyTorch wraps every optimizer's `step` in this code, which calls the hooks.
_CALLING_HOOKS = Optimizer.profile_hook_step(print).__code__

# The optimizers of the present step. One that is made anew each time keeps its first parameter.
_stepped: set[int] = set()
# How many the step before had.
_last_count = 0
# The optimizers that have made no step, and whether there was one when `steps` ended the rank.
_idle = weakref.WeakSet[Optimizer]()
was_cut_short = False


class Enough(SystemExit):
    """Ends the rank well, when it begins a step past those that it was to make."""


def watch() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_before))
    register_optimizer_step_post_hook(torch.compiler.disable(_after))


def finish() -> None:
    """The rank is about to return."""
    replicas.report()
    same_data.finish()
    same_order.finish()


def note_optimizer(optimizer: Optimizer) -> None:
    _idle.add(optimizer)


def before_forward() -> None:
    """In a pipeline, other stages would wait for this one before they got to their own passes."""
    if len(_stepped) >= _last_count and not _idle and not scheduler.current().has_messages:
        _stop_if_done()


def _stop_if_done() -> None:
    global was_cut_short
    rank = scheduler.current()
    if rank.progress.steps == rank.setup.steps and rank.is_own_process():
        was_cut_short = bool(_idle)
        rank.is_stopped = True
        raise Enough(0)


def _before(optimizer: Optimizer, *_: Any) -> None:
    global _last_count
    if _is_only_setting_up():
        return
    _idle.discard(optimizer)
    recording.before_step(optimizer)
    if _is_nested():
        return
    if _identity(optimizer) in _stepped:
        _stop_if_done()
        _last_count = len(_stepped)
        _stepped.clear()
        replicas.report()
    replicas.before_step(optimizer)


def _after(optimizer: Optimizer, *_: Any) -> None:
    # With a closure, the gradients are there only now.
    in_flight.note_step(optimizer)
    if allocators:
        holders.label_optimizer(optimizer)
    if _is_nested() or _is_only_setting_up():
        return
    rank = scheduler.current()
    recording.after_step(optimizer, begins_step=not _stepped)
    measuring.note_step(begins_step=not _stepped)
    if not _stepped:
        preemption.note_step()
        rank.progress = rank.progress._replace(steps=rank.progress.steps + 1)
        same_data.note_step(optimizer)
        same_order.note_step(optimizer, loaders.take_latest())
    _stepped.add(_identity(optimizer))
    replicas.after_step(optimizer)
    preemption.pass_point()


def _identity(optimizer: Optimizer) -> int:
    return id(next((each for group in optimizer.param_groups for each in group["params"]), None))


def _is_nested() -> bool:
    """Whether this is an inner step, as of ZeRO, after which the outer one has more to do."""
    return sum(code is _CALLING_HOOKS for code in _stack()) > 1


def _is_only_setting_up() -> bool:
    return any(code.co_name == patches.STEPS_TO_MAKE_STATE for code in _stack())


def _stack() -> Iterator[CodeType]:
    frame = inspect.currentframe()
    while frame:
        yield frame.f_code
        frame = frame.f_back
