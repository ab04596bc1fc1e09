"""Tells what each block of a GPU's memory is for, and which line has made it."""

import collections
import functools
import gc
import inspect
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..._frames import Frame, Owner, owner
from ..._measures import Holder, Holdings
from ..patches import training as patches
from ..patches.gpu_internals import MAKING_WEIGHTS, has_storage, storage_of

ACTIVATIONS = "activations"
OTHER = "other tensors"
_WEIGHTS = "weights"

# What PyTorch's own files allocate, by a piece of their paths. The innermost frame decides.
_KINDS = {
    "/distributed/fsdp/": "FSDP's buffers",
    "/nn/parallel/": "DDP's buckets",
    "/optim/": "the optimizer's temporaries",
    "/autograd/graph.py": "the backward pass's temporaries",
    "/nn/modules/": ACTIVATIONS,
}
_PROGRAM = "the program"
_MOST_LINES = 12
_MOST_TENSORS = 12

# The message of the last error for a lack of memory, and what held the memory then.
last_shortage = "", ""


def describe_caller(kind: str) -> tuple[str, tuple[str, int, str]]:
    """The kind of what is being allocated, and the innermost line that is not PyTorch's."""
    found = ""
    frame = inspect.currentframe()
    while frame:
        if role := _role_of((code := frame.f_code).co_filename):
            if role is _PROGRAM:
                return found or kind, (code.co_filename, frame.f_lineno, code.co_name)
            if found:
                pass
            elif role is not ACTIVATIONS or code.co_name == "forward":
                found = role
            elif code.co_name in MAKING_WEIGHTS:
                found = _WEIGHTS
        frame = frame.f_back
    return found or kind, ("", 0, "")


@functools.cache
def _role_of(file: str) -> str:
    if owner(file) < Owner.TORCH:
        return _PROGRAM
    kinds = (kind for piece, kind in _KINDS.items() if piece in file)
    return next(kinds, "") if owner(file) == Owner.TORCH else ""


def label_optimizer(optimizer: Optimizer) -> None:
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    _label_parameters(parameters)
    states = [each for each in optimizer.state.values() if isinstance(each, dict)]
    _label((value for state in states for value in state.values()), "the optimizer's state")


def label_all() -> None:
    """Before the first step, nothing else has shown which tensors are weights."""
    things = gc.get_objects()
    _label_parameters([each for each in things if issubclass(type(each), nn.Parameter)])
    for module in things:
        # A module that is half made has no lists yet.
        if issubclass(type(module), nn.Module) and "training" in vars(module):
            _label_parameters(list(module.parameters(recurse=False)))
        elif issubclass(type(module), Optimizer) and "param_groups" in vars(module):
            label_optimizer(module)


def _label_parameters(parameters: Sequence[Tensor]) -> None:
    _label(parameters, _WEIGHTS)
    _label((each.grad for each in parameters if each.is_leaf), "gradients")


def _label(values: Iterable[object], kind: str) -> None:
    for value in values:
        if isinstance(value, Tensor) and has_storage(tensor := patches.local_part(value)):
            if block := getattr(storage_of(tensor), "block", None):
                block.label(kind)


def summarize(blocks: Sequence[tuple[int, str, Any]]) -> Holdings:
    by_kind = collections.Counter[str]()
    by_line = collections.Counter[Frame]()
    for size, kind, (line, _, _) in blocks:
        by_kind[kind] += size
        by_line[Frame(*line)] += size
    # Of tensors that are alike, as those of each layer are, one is enough.
    alike = {(size, kind, line): (shape, dtype) for size, kind, (line, shape, dtype) in blocks}
    largest = [
        Holder(size, kind, Frame(*line), f"{dtype}{list(shape)}")
        for (size, kind, line), (shape, dtype) in sorted(alike.items())[::-1][:_MOST_TENSORS]
    ]
    return Holdings(dict(by_kind.most_common()), dict(by_line.most_common(_MOST_LINES)), largest)
