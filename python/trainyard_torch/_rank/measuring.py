"""Measures a rank's steps, and sums up its time and its memory at its end."""

import collections
import itertools
from typing import NamedTuple

from .._measures import Measures, StepTime
from . import pace, scheduler
from .dry import reads, twins
from .gpu import costs, streams
from .gpu.allocator import allocators
from .timeline import Mark, Track, host

# The steady step is the median of so many last ones.
_KEPT_STEPS = 64


class _End(NamedTuple):
    """The end of a step."""

    mark: Mark
    # Where each stream of the GPU stood then.
    streams: dict[Track, Mark]
    operations: float


_ends = collections.deque[_End](maxlen=_KEPT_STEPS + 1)


def start() -> None:
    _ends.append(_end_on_host())


def note_step(begins_step: bool) -> None:
    """An optimizer has stepped. A step of the job ends with the last of them."""
    if not begins_step:
        _ends.pop()
    if not allocators:
        return _ends.append(_end_on_host())
    pace.draw()
    fullest = max(allocators.values(), key=lambda each: each.cache.peaks())
    tracks = [track for (gpu, _), track in streams.tracks.items() if gpu == fullest.index]
    marks = {track: track.record(with_totals=True) for track in tracks}
    end = streams.current_on(fullest.index).track.record()
    _ends.append(_End(end, marks, costs.totals.operations))
    for allocator in allocators.values() if begins_step else ():
        allocator.curve = allocator.cache.take_curve()


def finish(has_idle_optimizer: bool) -> Measures:
    """All the rank's kernels must have ended."""
    uses = [allocator.use() for allocator in allocators.values()]
    return Measures(
        _steady_step(),
        max(uses, key=lambda use: use.reserved, default=None),
        host.kernel_seconds,
        reads.lines,
        costs.totals.without_rule,
        costs.totals.is_compiled,
        bool(twins.unchecked),
        has_idle_optimizer,
    )


def _end_on_host() -> _End:
    mark = Mark(None)
    mark.reach(host.time)
    return _End(mark, {}, costs.totals.operations)


def _steady_step() -> StepTime | None:
    """The first step counts from the rank's start, and so is taken only if it is the only one."""
    steps = [_between(*pair) for pair in itertools.pairwise(_ends)]
    if 1 < len(steps) == scheduler.current().progress.steps:
        del steps[0]
    steps.sort(key=lambda step: step.seconds)
    return steps[(len(steps) - 1) // 2] if steps else None


def _between(first: _End, last: _End) -> StepTime:
    seconds = (last.mark.time or 0.0) - (first.mark.time or 0.0)
    operations = last.operations - first.operations
    of_streams = [StepTime(seconds, {}, 0.0, operations)]
    for track, mark in last.streams.items():
        before = (first.streams[track].totals if track in first.streams else None) or {}
        spent = {
            label: total - before.get(label, 0) for label, total in (mark.totals or {}).items()
        }
        by_kernel = {label: time for label, time in spent.items() if label and time > 0}
        of_streams.append(StepTime(seconds, by_kernel, spent.get(None, 0.0), operations))
    return max(of_streams, key=lambda step: sum(step.by_kernel.values()))
