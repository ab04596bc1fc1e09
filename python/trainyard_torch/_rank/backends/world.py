"""The simulator's side of one backend of one process group."""

import collections
from collections.abc import Sequence

import torch.distributed as dist

from ..._protocol import GroupInfo, Timeout
from .. import scheduler
from ..store import SharedStore

# How many worlds this rank has made of each list of members. The default group's list is empty.
_worlds_made: collections.Counter[tuple[int, ...]] = collections.Counter()
# How many collectives this rank has made in each world.
_collectives_made: collections.Counter[int] = collections.Counter()


def compact(members: Sequence[int]) -> Sequence[int]:
    """Each call carries its group, and a range takes no longer for many members than for few."""
    if len(members) > 1 and (step := members[1] - members[0]):
        evenly = range(members[0], members[0] + step * len(members), step)
        if tuple(evenly) == tuple(members):
            return evenly
    return tuple(members)


class World:
    """Collectives are matched by their order in a world, and messages by their tags."""

    made: list[GroupInfo] = []

    def __init__(self, members: Sequence[int], name: str, backend: str) -> None:
        """No `members` stand for the default group."""
        rank = scheduler.current()
        members = tuple(members)
        _worlds_made[members] += 1
        serial = _worlds_made[members]
        self._key = f"{compact(members)} {serial}"
        self._name = name
        self.info = GroupInfo(range(rank.size), 0, "the default group", backend)
        if members:
            self.info = GroupInfo(compact(members), serial, f"group {name!r}", backend)
        everyone = self.info.members
        running = [each for each in rank.setup.running or () if each in everyone]
        if 0 < len(running) < len(everyone):
            self.info = self.info._replace(running=tuple(sorted(running, key=everyone.index)))
        World.made.append(self.info)
        self.rank = everyone.index(rank.rank)
        # Its rank in the simulator's world.
        self.place = self.info.present.index(rank.rank)
        # The world of all ranks is there from the start.
        self.id = 0

    def separate(self, timeout: Timeout | None) -> None:
        """Makes this a world of its own, which is a collective of its members."""
        rank = scheduler.current()
        arguments = f"to be named {self._name!r}"
        made = rank.start(
            "group",
            f"new_group({arguments})",
            members=tuple(self.info.members),
            running=self.info.running,
            title="new_group",
            arguments=arguments,
            group=self.info._replace(label="a group"),
            number=-1,
        )
        made.timeout = timeout
        if not rank.wait([made]):
            raise dist.DistStoreError(made.expiry)
        self.id = made.call.id

    def count_collective(self) -> int:
        """Gives the next collective its number."""
        _collectives_made[self.id] += 1
        return _collectives_made[self.id] - 1

    def store(self, purpose: str) -> SharedStore:
        """A store that only this world's members know."""
        return SharedStore(f"{purpose} of {self._key}")
