"""Tells a search of each optimizer's step, so that it can compare runs that return nothing."""

import random
import sys
import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _frames
from .._protocol import Update
from . import preemption, scheduler, tensors
from .checks import same_data
from .patches import training as patches

_is_on = False
# These are gathered until the outermost optimizer has stepped.
_weights: list[object] = []
_states: list[object] = []
_rates: list[float] = []
_inputs: list[int] = []
_last_batch = 0
_generators: dict[str, int] = {}


def start() -> None:
    global _is_on
    _is_on = True


def note_inputs(inputs: object) -> None:
    if _is_on:
        _inputs.append(same_data.digest(inputs))


def note_batch(batch: object) -> None:
    global _last_batch
    if _is_on:
        _last_batch = same_data.digest(batch)


def before_step(optimizer: Optimizer) -> None:
    """An inner optimizer counts too, as it has the state of ZeRO."""
    if _is_on:
        parameters = _parameters(optimizer)
        _weights.append(_hash(parameters))
        _states.append(_hash(optimizer.state.get(each) or {} for each in parameters))
        _rates.extend(
            float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None
        )


def after_step(optimizer: Optimizer, begins_step: bool) -> None:
    rank = scheduler.current()
    if not _is_on or not rank.is_own_process():
        return
    parameters = _parameters(optimizer)
    generators = _states_of_generators()
    update = Update(
        begins_step,
        _frames.here().frames,
        _hash(_weights),
        _hash(_states),
        tuple(_rates),
        _hash(_inputs) if _inputs else _last_batch,
        generators,
        frozenset(name for name, state in generators.items() if _generators.get(name) != state),
        _hash(each.grad for each in parameters),
        _hash([_hash(parameters)]),
        preemption.points_since_step(),
    )
    _generators.update(generators)
    for gathered in (_weights, _states, _rates, _inputs):
        gathered.clear()
    rank.ask(update)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _states_of_generators() -> dict[str, int]:
    states = {
        "PyTorch on the CPU": _hash([torch.get_rng_state()]),
        "Python": hash(random.getstate()[1]),
    }
    if torch.cuda.is_initialized():
        states["PyTorch on the GPU"] = _hash([torch.cuda.get_rng_state()])
    if numpy := sys.modules.get("numpy.random"):
        state = numpy.get_state(legacy=False)["state"]
        states["NumPy"] = _hash(
            each.tobytes() if hasattr(each, "tobytes") else each for each in state.values()
        )
    return states


def _hash(values: Iterable[object]) -> int:
    return zlib.crc32(ascii([_value(each) for each in values]).encode())


def _value(value: Any) -> object:
    if isinstance(value, Tensor):
        return tensors.digest(patches.local_part(value))
    if isinstance(value, dict):
        return sorted(
            (str(key), ascii(_value(each))) for key, each in value.items() if each is not None
        )
    if isinstance(value, list | tuple):
        return list(map(_value, value))
    return value if isinstance(value, int | float | str | bytes) else None
