"""What each rank can know of the others: vector clocks over the calls of one attempt.

A rank's time counts its calls, and what it does to stores and files.
"""

import collections
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from .._native import Outcome
from .._protocol import Call, GroupInfo, StoreRequest

# The names of the stores that stand for nothing on a cluster begin with these.
_BOOKKEEPING = ("GPUs of node", "ports", "agreements")

# How far each other rank is known to have got. These are never changed, so all ranks of a
# collective can share one.
Clock = Mapping[int, int]


class Moment(NamedTuple):
    """A rank is at this time, and knows this of the others."""

    rank: int
    time: int
    clock: Clock


class _Collective:
    def __init__(self, size: int) -> None:
        self.starts: dict[int, Moment] = {}
        self.unfinished = size
        # What a rank knows afterwards, by the id of what it knew before, which is kept with it.
        self.results: dict[int, tuple[Clock, Clock]] = {}


class Causality:
    def __init__(self, size: int) -> None:
        self._times = [0] * size
        self._clocks: list[Clock] = [{}] * size
        # The changes that have given each key of each store its value.
        self._keys: dict[tuple[str, str], list[Moment]] = {}
        self._collectives: dict[tuple[GroupInfo, int], _Collective] = {}
        # The starts of the sends that have not been received, by rank and id.
        self._sends: dict[tuple[int, int], Moment] = {}
        # For each sender and receiver, the receiver's time when each send arrived, and its id.
        self._arrivals: list[dict[int, collections.deque[tuple[int, int]]]] = [
            {} for _ in range(size)
        ]

    def tick(self, rank: int) -> Moment:
        self._times[rank] += 1
        return Moment(rank, self._times[rank], self._clocks[rank])

    def knows(self, rank: int, moment: Moment) -> bool:
        return rank == moment.rank or moment.time <= self._clocks[rank].get(moment.rank, 0)

    def learn(self, rank: int, moments: Iterable[Moment]) -> None:
        if news := [moment for moment in moments if not self.knows(rank, moment)]:
            self._clocks[rank] = _joined(self._clocks[rank], news)

    def note_store_request(self, rank: int, request: StoreRequest) -> None:
        store, method, arguments = request
        if store.startswith(_BOOKKEEPING) or not arguments:
            return
        for key in [arguments[0]] if isinstance(arguments[0], str) else arguments[0]:
            changes = self._keys.setdefault((store, key), [])
            if method not in ("set", "multi_set", "append", "queue_push"):
                self.learn(rank, changes)
            if method in ("append", "queue_push"):
                changes.append(self.tick(rank))
            elif method not in ("get", "check", "queue_len"):
                changes[:] = [self.tick(rank)]

    def note_start(self, rank: int, call: Call) -> None:
        if call.group is None or call.key:
            return
        moment = self.tick(rank)
        if call.verb == "send":
            self._sends[rank, call.id] = moment
        elif call.number is not None:
            key = call.group, call.number
            if key not in self._collectives:
                self._collectives[key] = _Collective(len(call.group.present))
            self._collectives[key].starts[rank] = moment

    def note_end(self, rank: int, call: Call, outcome: Outcome) -> None:
        if call.key:
            self.learn(rank, self._keys.get(call.key, ()))
        if call.group is None or call.key:
            return
        if outcome.sender is not None:
            sender = call.group.present[outcome.sender]
            send = outcome.sources[0].id
            self._clocks[rank] = _joined(self._clocks[rank], [self._sends.pop((sender, send))])
            arrivals = self._arrivals[sender].setdefault(rank, collections.deque())
            arrivals.append((self._times[rank], send))
        elif call.number is not None:
            self._end_collective(rank, call)

    def take_delivered(self, rank: int) -> list[int]:
        """The rank's sends whose receivers it has heard from since they arrived."""
        delivered = []
        for receiver, arrivals in list(self._arrivals[rank].items()):
            while arrivals and arrivals[0][0] < self._clocks[rank].get(receiver, 0):
                delivered.append(arrivals.popleft()[1])
            if not arrivals:
                del self._arrivals[rank][receiver]
        return delivered

    def _end_collective(self, rank: int, call: Call) -> None:
        """A real backend lets a rank go on as soon as it has what it needs."""
        assert call.group and call.number is not None
        collective = self._collectives[call.group, call.number]
        collective.unfinished -= 1
        if not collective.unfinished:
            del self._collectives[call.group, call.number]
        sources: Iterable[Moment] = collective.starts.values()
        root = None if call.peer is None else call.group.present[call.peer]
        if root is not None and call.verb in ("broadcast", "scatter"):
            sources = [collective.starts[root]]
        elif root not in (None, rank):
            return
        before = self._clocks[rank]
        if id(before) not in collective.results:
            collective.results[id(before)] = before, _joined(before, sources)
        self._clocks[rank] = collective.results[id(before)][1]


def _joined(clock: Clock, moments: Iterable[Moment]) -> Clock:
    joined = dict(clock)
    seen = {id(clock)}
    for rank, time, known in moments:
        joined[rank] = max(time, joined.get(rank, 0))
        if id(known) not in seen:
            seen.add(id(known))
            for other, count in known.items():
                joined[other] = max(count, joined.get(other, 0))
    return joined
