"""Which ranks of a large dry run run, and which of them each of the others is the twin of."""

import bisect
import random
from collections.abc import Sequence

from ._protocol import Need
from ._settings import Settings

# A rank is a process of 100 MiB or more. By default, all of a job run up to this many.
MOST_RUNNING = 64
# Of a larger job, so many are picked, and more join them only where those need others.
_PICKED = 5
# With those, a rank that is not essential is left out if more than this many would run.
_ENOUGH = 16


class MoreRanks(Exception):
    """The job has to start again, with more ranks. Its arguments are the new needs."""


def consider(settings: Settings, needs: Sequence[Need]) -> None:
    """Raises `MoreRanks` if these needs change which ranks run."""
    new = [need for need in needs if need not in settings.needs]
    if new and choose(settings, [*settings.needs, *new]) not in (None, settings.running):
        raise MoreRanks(*new)


def choose(settings: Settings, needs: Sequence[Need]) -> tuple[int, ...] | None:
    """The ranks to run, which may be all. None says that too many would be needed."""
    return _choose(settings, needs) or _choose(settings, [n for n in needs if n.is_for_values])


def _choose(settings: Settings, needs: Sequence[Need]) -> tuple[int, ...] | None:
    size = settings.size
    most = settings.ranks_run or MOST_RUNNING
    if size <= most:
        return tuple(range(size))
    # The first and the last rank often do what no other does.
    essential = [0, *dict(settings.stragglers), *(settings.crash or ())[:1], size - 1]
    drawn = random.Random(settings.seed).sample(range(size), min(size, 2 * most))
    picked = list(dict.fromkeys([*essential, 1, *drawn]))[: settings.ranks_run or _PICKED]
    running = _with_needed(set(essential), needs, size)
    for rank in picked:
        if len(more := _with_needed({*running, rank}, needs, size)) <= (
            settings.ranks_run or _ENOUGH
        ):
            running = more
    return tuple(sorted(running)) if len(running) <= most else None


def _with_needed(ranks: set[int], needs: Sequence[Need], size: int) -> set[int]:
    unseen = list(ranks)
    seen: set[object] = set()
    while unseen:
        rank = unseen.pop()
        for members, places, _ in needs:
            group = _group_like(members, rank)
            if not group or (group, places) in seen or max(group[0], group[-1]) >= size:
                continue
            seen.add((group, places))
            new = {group[place] for place in places} - ranks
            ranks |= new
            unseen += new
    return ranks


def _group_like(members: Sequence[int], rank: int) -> Sequence[int]:
    """If the members are a line of a mesh, the line beside it that has this rank."""
    if rank in members:
        return members
    if not isinstance(members, range) or members.step < 0:
        return ()
    if members.start // members.step % len(members):
        return ()
    start = rank - rank // members.step % len(members) * members.step
    return range(start, start + members.step * len(members), members.step)


def models(members: Sequence[int], running: Sequence[int], size: int) -> list[int]:
    """For each member, the place among those `running` of the one whose values it has.

    A twin is like the nearest, but not like the job's first or last rank if there is another.
    """
    places = {rank: place for place, rank in enumerate(running)}
    typical = sorted(rank for rank in running if 0 < rank < size - 1) or sorted(running)

    def nearest(rank: int) -> int:
        at = bisect.bisect(typical, rank)
        return min(typical[max(0, at - 1) : at + 1], key=lambda other: abs(other - rank))

    return [places[rank if rank in places else nearest(rank)] for rank in members]
