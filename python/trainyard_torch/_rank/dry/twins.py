"""A call of a group in which some members are twins.

The simulator's world has only the members that run. A twin is taken to give what its model gives.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _twins
from ..._protocol import ALONE, Call, GroupInfo, Need, Needs
from .. import scheduler, tensors
from ..backends.world import World, compact
from ..pending import Land, Operands

Adapted = tuple[Call, Operands | None, Land | None]

# The groups on which the rank has made collectives, though no other member runs.
unchecked: set[Sequence[int]] = set()


class _Group(NamedTuple):
    # The ranks in the group of the members that run.
    running: list[int]
    # For each member, the place of its model among those.
    models: list[int]
    # How many members this rank stands for.
    weight: int


@functools.cache
def _describe(info: GroupInfo) -> _Group:
    rank = scheduler.current()
    models = _twins.models(info.members, info.present, rank.size)
    weight = models.count(info.present.index(rank.rank))
    return _Group([info.members.index(each) for each in info.present], models, weight)


def adapt(
    call: Call,
    world: World,
    operands: Operands | None,
    land: Land | None,
    outputs: Sequence[Tensor],
) -> Adapted:
    group = _describe(world.info)
    if len(group.running) == 1 and call.is_collective:
        # Nothing could show that this call is a stray one. One restart serves all such groups.
        lonely = dict.fromkeys(each.members for each in World.made if len(each.running or ()) == 1)
        _ask_for(*(Need(each, (0, len(each) - 1), is_for_values=False) for each in lonely))
        unchecked.add(world.info.members)
    if call.peer in group.running:
        call = call._replace(peer=group.running.index(call.peer))
    elif call.verb in ("send", "recv") and call.peer is not None:
        return _message(call, world)
    elif call.peer is not None:
        if land and call.verb != "reduce":
            _ask_for(Need(world.info.members, (call.peer,)))
        # The first member stands in for the root, and has nothing to give.
        call = call._replace(peer=0, is_unknown=True)
        land = None
        if call.verb == "scatter" and world.place == 0:
            return call, Operands([0] * len(group.running), lambda _: None), None

    if call.verb in ("scatter", "alltoall", "reduce_scatter") and operands and operands.sizes:
        operands = _only_for(group.running, operands, len(group.models))
    if call.verb == "alltoall":
        assert call.expected and call.true_sizes
        sizes, expected = call.true_sizes, call.expected
        call = call._replace(
            true_sizes=[sizes[rank] for rank in group.running],
            expected=[expected[rank] for rank in group.running],
        )
    if call.op and operands:
        operands = _weighted(operands, call, group.weight)
    if call.op in ("PRODUCT", "BXOR"):
        land = None
    if land and call.verb in ("allgather", "gather", "alltoall"):
        sizes = [tensor.nbytes for tensor in outputs]
        if len(sizes) != len(group.models):
            sizes = [sum(sizes) // len(group.models)] * len(group.models)
        is_alike = all(
            size == sizes[group.running[at]] for size, at in zip(sizes, group.models, strict=True)
        )
        land = functools.partial(_spread, land, group, sizes) if is_alike else None
    return call, operands, land


def _message(call: Call, world: World) -> Adapted:
    """If its peer cannot run, a message takes its time, and is always there to be taken."""
    assert call.peer is not None
    members = world.info.members
    # A pipeline may have a group of its own, or lie across a larger one.
    stride = 1 if len(members) <= _twins.MOST_RUNNING // 2 else abs(call.peer - world.rank)
    line = compact(members[world.rank % stride :: stride])
    _ask_for(Need(line, range(len(line))))
    alone = call._replace(
        verb="broadcast",
        world=ALONE,
        peer=0,
        expected=None,
        members=sorted([members[world.rank], members[call.peer]]),
        traffic=call.traffic or call.true_received,
        is_unknown=True,
    )
    return alone, None, None


@functools.cache
def _ask_for(*needs: Need) -> None:
    scheduler.flush_output()
    scheduler.current().ask(Needs(needs))


def _only_for(ranks: Sequence[int], operands: Operands, members: int) -> Operands:
    """Of what is dealt out to all members, the parts for these."""
    is_whole = len(operands.sizes) != members
    sizes = [sum(operands.sizes) // members] * members if is_whole else operands.sizes
    starts = [0, *itertools.accumulate(sizes)]

    def write(target: memoryview) -> None:
        whole = memoryview(bytearray(starts[-1]))
        operands.write(whole)
        target[:] = b"".join(whole[starts[rank] : starts[rank + 1]] for rank in ranks)

    kept = [sizes[rank] for rank in ranks]
    return Operands([sum(kept)] if is_whole else kept, write)


def _weighted(operands: Operands, call: Call, weight: int) -> Operands:
    if call.op != "SUM":
        return operands

    def write(target: memoryview) -> None:
        operands.write(target)
        tensors.viewed(target, getattr(torch, call.dtype)).mul_(weight)

    return Operands(operands.sizes, write)


def _spread(land: Land, group: _Group, sizes: Sequence[int], received: memoryview) -> None:
    """Gives each twin the part of its model."""
    starts = [0, *itertools.accumulate(sizes[rank] for rank in group.running)]
    parts = [received[start:end] for start, end in itertools.pairwise(starts)]
    land(memoryview(bytearray().join(parts[model] for model in group.models)))
