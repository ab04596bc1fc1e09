"""The check `order`. The library has its third part, the rule on two reductions."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ... import _checks
from ... import _words as words
from ..._errors import CheckFailed
from ..._protocol import Call, GroupInfo
from .. import advice

# A collective's group, and its number there.
Key = tuple[GroupInfo | None, int | None]

_MOST_SHOWN = 4


@dataclass(eq=False)
class _Collective:
    key: Key
    size: int
    calls: dict[int, Call] = field(default_factory=dict)
    # The ranks that have queued it behind one that is still open.
    behind: set[int] = field(default_factory=set)


class GroupOrder:
    """A GPU may run NCCL's kernels one at a time, in the order of their launch.

    This plays that through: a collective ends once it is the first in all its members' queues.
    """

    def __init__(self, checked: set[str]) -> None:
        self._checked = checked
        self._open: dict[Key, _Collective] = {}
        self._queues = collections.defaultdict[int, collections.deque[_Collective]](
            collections.deque
        )
        self._first_groups: dict[int, GroupInfo] = {}

    def note(self, rank: int, call: Call) -> None:
        assert call.group
        if len(call.group.members) == 1:
            return
        if self._first_groups.setdefault(rank, call.group) != call.group:
            self._checked.add("order")
        key = call.group, call.number
        collective = self._open.setdefault(key, _Collective(key, len(call.group.present)))
        collective.calls[rank] = call
        if self._queues[rank]:
            collective.behind.add(rank)
        self._queues[rank].append(collective)
        changed = [collective]
        while changed:
            collective = changed.pop()
            if collective.behind:
                self._look_for_circle(collective)
            elif len(collective.calls) == collective.size and collective.key in self._open:
                del self._open[collective.key]
                changed += self._end(collective)

    def _end(self, collective: _Collective) -> list[_Collective]:
        """Gives those that come first now."""
        firsts: dict[_Collective, None] = {}
        for rank in collective.calls:
            queue = self._queues[rank]
            queue.popleft()
            if queue:
                queue[0].behind.discard(rank)
                firsts[queue[0]] = None
        return list(firsts)

    def _look_for_circle(self, start: _Collective) -> None:
        # Each way is a list of ranks, with the collective that each has first and one behind that.
        ways: list[tuple[_Collective, dict[int, list[Call]]]] = [(start, {})]
        seen = {start}
        while ways:
            last, way = ways.pop()
            for rank in sorted(last.behind):
                ahead = self._queues[rank][0]
                if ahead is start or ahead not in seen:
                    longer = way | {rank: [ahead.calls[rank], last.calls[rank]]}
                    if ahead is start:
                        raise _failure("start the collectives of NCCL groups", longer, _COMPETING)
                    seen.add(ahead)
                    ways.append((ahead, longer))


class ShardPairs:
    """Modules of one size fit each other's collectives, so no backend notices a mix-up."""

    def __init__(self, checked: set[str]) -> None:
        self._checked = checked
        self._open: dict[Key, dict[int, Call]] = {}

    def note(self, rank: int, call: Call) -> None:
        assert call.group
        calls = self._open.setdefault((call.group, call.number), {})
        calls[rank] = call
        if len(calls) == len(call.group.present):
            del self._open[call.group, call.number]
        other, first = next(iter(calls.items()))
        if other != rank:
            self._checked.add("order")
        if first.name == call.name and first.origin.module != call.origin.module:
            listing = _listing({other: [first], rank: [call]})
            what = f"FSDP pairs the shards of different modules{listing}\n{advice.SKIPPED_MODULE}"
            raise _checks.failure("order", what)


_COMPETING = (
    "On a GPU the first can keep the second from running, and then each waits for the other. "
    "Start them in one order on all ranks, even if they are asynchronous."
)


def of_reductions(disputed: Sequence[tuple[int, Call | None]]) -> CheckFailed:
    """Words the library's finding, which has two ranks' calls in their order."""
    calls: dict[int, list[Call]] = {}
    for rank, call in disputed:
        # The library keeps one call for each line, so its number may be that of another.
        calls.setdefault(rank, []).extend([call._replace(number=None)] if call else [])
    fix = (
        "Collectives are matched by their order, so each is combined with the other. In a loop "
        "over a dict, sort the keys. If ranks only take turns at two branches of one reduction, "
        "make it from one line."
    )
    return _failure("make reductions", calls, fix)


def _failure(what: str, calls: Mapping[int, Sequence[Call]], fix: str) -> CheckFailed:
    return _checks.failure("order", f"ranks {what} in opposite order{_listing(calls)}\n{fix}")


def _listing(calls: Mapping[int, Sequence[Call]]) -> str:
    states = {}
    for rank, own in calls.items():
        texts = [words.call(call) + words.place(call.origin.frames) for call in own[:_MOST_SHOWN]]
        if len(own) > _MOST_SHOWN:
            texts.append(f"{len(own) - _MOST_SHOWN} more")
        states[rank] = [("calls", "call", "\nand then ".join(texts))]
    return words.listing(states)
