"""A rank's part in the check `same-data`: it hashes the batches on which it trains.

Equal batches prove nothing, as each rank may take its own slice of them. So what counts is what
reaches a data-parallel model's forward pass, and only if a step follows. Where no such pass is
seen, as without DDP and FSDP, what the rank gives to its reductions counts instead.
"""

import collections
import dataclasses
import hashlib
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _frames
from ..._frames import Frame
from ..._observations import Batches
from ..._protocol import Call
from .. import node, scheduler, tensors
from ..gpu import capture

# Ranks that sample at random do not draw so much alike by chance.
_LEAST_BATCHES = 4
_LEAST_SAMPLES = 16
# A run that is shorter than that is compared whole, if it has so many samples.
_LEAST_SAMPLES_OF_A_RUN = 4
# A module that exchanges no more elements than this only logs a number.
_MOST_LOGGED = 4
_MOST_DEPTH = 5


class _Batch(NamedTuple):
    digest: int
    samples: int
    shapes: set[torch.Size]
    frames: tuple[Frame, ...]


class _Pass(NamedTuple):
    """A forward pass, with the batches that were drawn for it."""

    batches: list[_Batch]
    inputs: int
    # Whether its inputs are as large as the batch's tensors, and so at most have noise added.
    is_whole: bool
    # Whether `inputs` stands for the operands of the step's reductions.
    is_by_reductions: bool = False


# A program may draw ahead, or from several loaders.
_drawn = collections.deque[_Batch](maxlen=8)
_before_step: list[_Pass] = []
_trained: list[_Pass] = []
# The hashes of what has been reduced since the last step, and its elements in each group.
_operands: list[object] = []
_reduced = collections.Counter[Sequence[int]]()
_stretches = 0
_data_parallel: dict[Sequence[int], None] = {}
_model_parallel: dict[Sequence[int], None] = {}
# Those of them in which a forward pass reduces. In the others, it may only gather weights.
_tensor_parallel: set[Sequence[int]] = set()


def note_batch(batch: object, indices: int, samples: int) -> None:
    """Its indices count too, since made-up data may well be the same everywhere."""
    if node.is_checking("same-data") and scheduler.current().size > 1:
        leaves = list(_leaves(batch))
        shapes = {leaf.shape for leaf in leaves if isinstance(leaf, Tensor)}
        digest = _hash([indices, *map(_digest, leaves)])
        _drawn.append(_Batch(digest, samples, shapes, _frames.here().frames))


def note_forward(inputs: object, members: Sequence[int] = ()) -> None:
    """A forward pass of training through DDP, which has these `members`, or through FSDP."""
    if members:
        _data_parallel[members] = None
    if graph := capture.current():
        return graph.add(lambda: note_forward(inputs, members))
    if not _drawn:
        return
    given = [leaf for leaf in _leaves(inputs) if isinstance(leaf, Tensor)]
    shapes = {tensor.shape for tensor in given if tensor.ndim > 1}
    # Of several batches, each rank may have picked its own.
    is_whole = len(_drawn) == 1 and bool(shapes) and shapes <= _drawn[0].shapes
    digest = _hash(list(map(_digest, given)) or _unknown())
    _before_step.append(_Pass(list(_drawn), digest, is_whole))
    _drawn.clear()


def note_call(call: Call, operands: Sequence[Tensor]) -> None:
    assert call.group
    if call.origin.module:
        _data_parallel[call.group.members] = None
    elif call.origin.is_in_module and any(each.numel() > _MOST_LOGGED for each in operands):
        _model_parallel[call.group.members] = None


def note_reduction(call: Call, operands: Sequence[Tensor]) -> None:
    assert call.group
    if call.origin.is_in_module and any(each.numel() > _MOST_LOGGED for each in operands):
        _tensor_parallel.add(call.group.members)
    if _drawn and not _before_step:
        _reduced[call.group.members] += sum(each.numel() for each in operands)
        _operands.extend(_digest(each) for each in operands if each.numel() > _MOST_LOGGED)


def note_step(optimizer: torch.optim.Optimizer) -> None:
    if _operands and _drawn and not _before_step:
        groups = optimizer.param_groups
        size = sum(each.numel() for g in groups for each in g["params"] if each.requires_grad)
        # Less than that cannot have been the gradients.
        enough = [members for members, count in _reduced.items() if count >= size]
        if averaging := [members for members in enough if members not in _tensor_parallel]:
            _data_parallel.update(dict.fromkeys(averaging))
            _before_step.append(_Pass(list(_drawn), _hash(_operands), False, True))
            _drawn.clear()
    _operands.clear()
    _reduced.clear()
    _trained.extend(_before_step)
    _before_step.clear()
    if len(_trained) >= _LEAST_BATCHES and _samples() >= _LEAST_SAMPLES:
        _report([None if each.is_whole else each.inputs for each in _trained])


def finish() -> None:
    if not _stretches and _samples() >= _LEAST_SAMPLES_OF_A_RUN:
        _report([each.inputs for each in _trained])


def digest(value: object) -> int:
    return _hash(list(map(_digest, _leaves(value))))


def _samples() -> int:
    return sum(each.batches[-1].samples for each in _trained)


def _report(inputs: Sequence[int | None]) -> None:
    global _stretches
    digest = _hash([[batch.digest for each in _trained for batch in each.batches], inputs])
    frames = _trained[0].batches[-1].frames
    # Ranks that give the same to all their reductions share no work, whatever they exchange.
    may_share = not all(each.is_by_reductions for each in _trained)
    groups = list(_data_parallel), list(_model_parallel) if may_share else []
    scheduler.current().observations.append(
        Batches(_stretches, digest, len(_trained), frames, *groups)
    )
    _stretches += 1
    _trained.clear()


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    if dataclasses.is_dataclass(value) and hasattr(value, "__dict__"):
        value = vars(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple) and depth < _MOST_DEPTH:
        for each in value:
            yield from _leaves(each, depth + 1)
    else:
        yield value


def _digest(leaf: Any) -> object:
    if isinstance(leaf, Tensor):
        digest = tensors.digest(leaf)
        return _unknown() if digest is None else digest
    if isinstance(leaf, str | bytes | int | float | None):
        return leaf
    # This covers arrays and images.
    return zlib.crc32(leaf.tobytes()) if hasattr(type(leaf), "tobytes") else _unknown()


def _unknown() -> str:
    """What cannot be read counts as the rank's own."""
    return f"rank {scheduler.current().rank}"


def _hash(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(value).encode(), digest_size=8).digest(), "little")
