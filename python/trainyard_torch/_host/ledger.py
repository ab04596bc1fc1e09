"""What each rank of a job has called and waits for, in PyTorch's terms, kept for diagnoses."""

import collections
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .._protocol import IDLE_VERBS, Call, GroupInfo, Turn, Wait

if TYPE_CHECKING:
    from .._native import Finished


@dataclass
class RankState:
    unfinished: dict[int, Call] = field(default_factory=dict)
    waits: list[Wait] = field(default_factory=list)
    last_call: Call | None = None
    collectives: int = 0
    has_returned: bool = False

    def awaited(self) -> list[Call]:
        ids = (call for wait in self.waits for call in wait.calls)
        return [self.unfinished[call] for call in ids if call in self.unfinished]


class Ledger:
    def __init__(self, size: int) -> None:
        self.ranks = [RankState() for _ in range(size)]
        self.now = 0.0
        # The sends that have not been received, in order, by group, sender, receiver and tag.
        self._sends: dict[tuple[GroupInfo, int, int, int], collections.deque[Call]] = {}
        # Each rank's call in the collectives that not all have finished, and how many have.
        self._meetings: dict[object, dict[int, Call]] = {}
        self._leavers = collections.Counter[object]()

    def note_turn(self, rank: int, turn: Turn) -> None:
        state = self.ranks[rank]
        state.waits = turn.waits
        for call in turn.calls:
            call = state.unfinished[call.id] = call._replace(signal=None)
            if call.verb not in IDLE_VERBS:
                state.last_call = call
            if call.number is not None:
                state.collectives += call.verb != "group"
                self._meetings.setdefault((call.group, call.number), {})[rank] = call
            elif call.verb == "send":
                assert call.group and call.peer is not None
                route = (call.group, rank, call.group.members[call.peer], call.tag)
                self._sends.setdefault(route, collections.deque()).append(call)
        for cancelled in turn.cancelled:
            state.unfinished.pop(cancelled, None)

    def note_reply(self, rank: int, reply: "Finished") -> dict[int, Call] | None:
        """Gives the calls at both ends, by rank, if what has come is not what `rank` expects."""
        call_id, sender, received = reply
        sizes = received.sizes
        call = self.ranks[rank].unfinished.pop(call_id, None)
        if call is None or call.group is None:
            return None
        members = call.group.members
        if sender is not None:
            route = (call.group, members[sender], rank, call.tag)
            send = self._sends[route].popleft()
            if not self._sends[route]:
                del self._sends[route]
            fits = send.dtype == call.dtype and sizes == call.expected
            return None if fits else {members[sender]: send, rank: call}
        if call.number is None:
            return None
        key = (call.group, call.number)
        meeting = self._meetings[key]
        for member, size, expected in zip(members, sizes, call.expected or (), strict=False):
            if size != expected:
                return {member: meeting[member], rank: call}
        self._leavers[key] += 1
        if self._leavers[key] == len(members):
            del self._meetings[key], self._leavers[key]
        return None

    def disputed_collective(self) -> dict[int, Call] | None:
        """The calls, by rank, of the first collective on which its members disagree."""
        meetings = self._meetings.values()
        return next((m for m in meetings if len({call.name for call in m.values()}) > 1), None)

    def unreceived(self) -> list[tuple[int, Call]]:
        """Each sender with its oldest send to a receiver."""
        return [(route[1], sends[0]) for route, sends in self._sends.items()]
