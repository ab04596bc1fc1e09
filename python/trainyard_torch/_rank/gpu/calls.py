"""Puts NCCL's calls in order with a GPU's streams.

A call starts when its stream has got to it, and a `wait` holds up only the stream that is current.
The rank runs on until it needs the values of one of the call's tensors.
"""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

from ... import _frames
from .. import node, pace, scheduler
from ..pending import Lane, Pending
from ..timeline import Mark
from . import capture, costs, streams

_LAUNCH = costs.Cost((costs.OTHER, "launches of calls"), 0.0)


class _Unawaited(NamedTuple):
    pending: Pending
    # As in PyTorch, the call keeps its tensors alive until a stream has waited for it.
    storages: Sequence[Any]


_unawaited = collections.defaultdict[Lane | None, collections.deque[_Unawaited]](collections.deque)


def begin(pending: Pending, stream: streams.Stream, storages: Sequence[Any]) -> None:
    """A call is about to be submitted."""
    rank = scheduler.current()
    stream.track.run(*_LAUNCH[:2])
    pace.draw()
    pending.ready = stream.track.record()
    pending.end = Mark(pending)
    pending.gpu = stream.device_index
    queue = _unawaited[pending.lane]
    # PyTorch's watchdog lets go of the tensors of a call that has ended, such as a lone send.
    while queue and queue[0].pending.is_finished and not queue[0].pending.land:
        queue.popleft()
    queue.append(_Unawaited(pending, storages))
    if rank.setup.stops_at_calls:
        rank.synchronize(pending.ready)
        pending.ready = None


def order_stream(steps: Sequence[Pending], stream: streams.Stream) -> None:
    """The stream waits for these calls, and so for the earlier ones of their communicator."""
    rank = scheduler.current()
    origin = _frames.here()
    for step in steps:
        assert step.end
        stream.track.wait(step.end)
        queue = _unawaited[step.lane]
        while queue and queue[0].pending.call.id <= step.call.id:
            pending, storages = queue.popleft()
            pending.awaited_at = origin
            if pending.is_finished:
                rank.land(pending)
            elif pending.needs_values:
                for storage in storages:
                    storage.memory.awaited.append(pending)
        # The kernels of a graph with values get them past `Memory`, which would have waited.
        if capture.is_in_graph() and not node.is_dry():
            rank.await_on_gpu(step)


def land_awaited() -> None:
    """This comes before a graph, for the same reason."""
    if not node.is_dry():
        streams.learn_times()
