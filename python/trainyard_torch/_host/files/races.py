"""The check `file-race`: if two ranks touch one file and one writes, something must order them.

Calls, stores and locks order ranks. So does seeing a file appear, but only up to its creation: what
is written to it afterwards may not be there yet.
"""

import collections
import enum
import linecache
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ... import _checks
from ... import _words as words
from ..causality import Causality, Moment
from .overlay import is_librarys
from .stacks import Lines

# Libraries check what they find in these, and make it again if it is broken.
_CACHE = re.compile(r"/(\.cache|__pycache__|\.triton|torchinductor_[^/]*)/|^/dev/shm/[^/]*$")
_NUMBER = re.compile(r"[0-9]+")
_LISTS = re.compile(r"\b(i?r?glob|listdir|scandir|iterdir|walk)\(")


class Use(enum.Enum):
    """Each has its words, as `words.listing` takes them."""

    READ = "reads", "read", "it"
    # It creates or empties the file.
    WRITE = "writes", "write", "it"
    APPEND = "appends", "append", "to it"
    # It opens what is there for writing. Ranks may each write a part, or only read.
    UPDATE = "updates", "update", "it"
    REPLACE = "renames", "rename", "a file to it"
    REMOVE = "moves or removes", "move or remove", "it"
    # These are uses of a folder.
    LIST = "lists", "list", "it, and reads what it finds"
    FILL = "makes", "make", "a file in it"


_CONFLICTS = {
    *(frozenset((Use.WRITE, other)) for other in Use),
    *(frozenset((Use.READ, other)) for other in (Use.APPEND, Use.REPLACE, Use.REMOVE)),
    *(frozenset((Use.UPDATE, other)) for other in (Use.REPLACE, Use.REMOVE)),
}


class _Access(NamedTuple):
    use: Use
    moment: Moment
    lines: Lines
    # How often the rank had slept by then.
    sleeps: int = 0
    # Whether the rank had looked for the file before its last sleep.
    is_poll: bool = False
    has_created: bool = False


@dataclass
class _File:
    # The latest of each use by each rank.
    accesses: dict[Use, dict[int, _Access]] = field(default_factory=dict)
    # The sleeps of each rank when it first looked for the file.
    first_looks: dict[int, int] = field(default_factory=dict)
    last_locker: int | None = None
    is_locked: bool = False
    # When it appeared, and when it was removed after that.
    creation: Moment | None = None
    removal: Moment | None = None


@dataclass
class _Listing:
    access: _Access
    # A file that the rank has learnt of only by its first listing of the folder.
    surprise: _Access | None
    # The makers of the files that it has since read there, by their names without the numbers.
    makers: dict[str, set[int]] = field(default_factory=dict)


@dataclass
class _Folder:
    # Each rank's latest making of an entry, and its latest listing.
    creations: dict[int, _Access] = field(default_factory=dict)
    listings: dict[int, _Listing] = field(default_factory=dict)
    removal: _Access | None = None


class Races:
    """`size_of` gives the bytes of a file, or None if it is gone."""

    def __init__(self, causality: Causality, size_of: Callable[[str], int | None]) -> None:
        self._causality = causality
        self._size_of = size_of
        self._files = collections.defaultdict[str, _File](_File)
        self._folders = collections.defaultdict[str, _Folder](_Folder)
        self._sleeps = collections.Counter[int]()
        self._found: list[tuple[str, _Access, _Access]] = []
        self.has_checked = False
        self.has_seen_creations = False

    def note_sleep(self, rank: int) -> None:
        self._sleeps[rank] += 1

    def note_look(self, rank: int, path: str, exists: bool) -> None:
        if file := self._files.get(path):
            file.first_looks.setdefault(rank, self._sleeps[rank])
            if exists and file.creation:
                self._causality.learn(rank, [file.creation])
            elif file.creation and file.removal and self._causality.knows(rank, file.creation):
                self._causality.learn(rank, [file.removal])

    def note_miss(self, rank: int, path: str) -> None:
        """The rank has tried to open a file that is not there."""
        if not is_librarys(path):
            self._files[path].first_looks.setdefault(rank, self._sleeps[rank])

    def note_listing(self, rank: int, path: str, lines: Lines) -> None:
        if not self.is_of_interest(path + "/"):
            return
        folder = self._folders[path]
        creations = folder.creations.values()
        news = (each for each in creations if not self._causality.knows(rank, each.moment))
        surprise = None if rank in folder.listings else next(news, None)
        self._causality.learn(rank, [each.moment for each in creations])
        access = _Access(Use.LIST, self._causality.tick(rank), lines, self._sleeps[rank])
        folder.listings[rank] = _Listing(access, surprise)

    def note_new_folder(self, rank: int, path: str) -> None:
        """It could not have been made before the old one was gone, so it may serve as a lock."""
        if path in self._folders and (removal := self._folders[path].removal):
            self._causality.learn(rank, [removal.moment])

    def note_folder_removal(self, rank: int, path: str, lines: Lines) -> None:
        """`rmtree` lists a folder, but unlike a poll it does not wait for anything to be there."""
        if not self.is_of_interest(path + "/"):
            return
        removal = _Access(Use.REMOVE, self._causality.tick(rank), lines)
        listing = self._folders[path].listings.get(rank)
        if listing and listing.surprise:
            self._found.append((path, listing.surprise, removal))
        self._folders[path] = _Folder(removal=removal)

    def note_lock(self, rank: int, path: str, is_of_contents: bool) -> None:
        """Only one rank runs at a time, so the last holder has done with the lock.

        A file that is created exclusively is a lock too, but not on its own contents.
        """
        file = self._files[path]
        file.is_locked |= is_of_contents
        if file.last_locker is not None:
            self._causality.learn(rank, [self._causality.tick(file.last_locker)])
        file.last_locker = rank

    def note_appearance(self, rank: int, path: str, lines: Lines) -> None:
        if not self.is_of_interest(path):
            return
        self.has_seen_creations = True
        creation = _Access(Use.FILL, self._causality.tick(rank), lines)
        self._files[path].creation, self._files[path].removal = creation.moment, None
        above, _, name = path.rpartition("/")
        self._folders[above].creations[rank] = creation
        for listing in self._folders[above].listings.values():
            # One more rank's file, named like those that the listing has led to, is too late.
            makers = listing.makers.get(_NUMBER.sub("0", name), {rank})
            if rank not in makers and not self._causality.knows(rank, listing.access.moment):
                self._found.append((above, listing.access, creation))
        while above:
            removal = self._folders[above].removal if above in self._folders else None
            if removal and not self._causality.knows(rank, removal.moment):
                self._found.append((above, removal, creation))
            above = above.rpartition("/")[0]

    def is_of_interest(self, path: str) -> bool:
        return not _CACHE.search(path) and not is_librarys(path)

    def is_written(self, path: str) -> bool:
        return path in self._files and bool(self._files[path].accesses.keys() - {Use.READ})

    def note_use(self, rank: int, path: str, use: Use, exists: bool, lines: Lines) -> None:
        file = self._files[path]
        sleeps = self._sleeps[rank]
        is_poll = file.first_looks.setdefault(rank, sleeps) < sleeps
        is_new = not exists and use is not Use.REPLACE
        if is_new:
            self.note_appearance(rank, path, lines)
        access = _Access(use, self._causality.tick(rank), lines, sleeps, is_poll, is_new)
        if use is Use.REPLACE and not exists:
            self.note_appearance(rank, path, lines)
        if use is Use.REMOVE:
            file.removal = access.moment
        if use is Use.READ and file.creation:
            folder, _, name = path.rpartition("/")
            if listing := self._folders[folder].listings.get(rank):
                listing.makers.setdefault(_NUMBER.sub("0", name), set()).add(file.creation.rank)
        self.has_checked |= use in (Use.WRITE, Use.REPLACE, Use.REMOVE)
        for earlier_use, accesses in file.accesses.items():
            if frozenset((use, earlier_use)) in _CONFLICTS:
                for earlier in accesses.values():
                    if not self._are_ordered(file, earlier, access):
                        self._found.append((path, earlier, access))
        file.accesses.setdefault(use, {})[rank] = access

    def note_move(self, rank: int, tree: list[str], target: str, lines: Lines) -> None:
        """The folder that `tree` begins with is renamed, with the files that ranks have used."""
        for path in tree[1:]:
            if path in self._files and self._files[path].accesses:
                self.note_use(rank, path, Use.REMOVE, True, lines)
                self.note_use(rank, target + path.removeprefix(tree[0]), Use.REPLACE, False, lines)

    def check(self, name_of: Callable[[str], str]) -> None:
        """This comes at the end of a turn, as a program opens a file before it locks it."""
        found, self._found = self._found, []
        # What each rank has learnt from a poll that succeeded at once.
        polled: dict[tuple[int, int], int] = {}
        for path, earlier, later in found:
            if earlier.use is Use.LIST and not self._is_a_merge(path, earlier, later):
                continue
            pair = later.moment.rank, earlier.moment.rank
            if later.use is Use.READ and earlier.use is not Use.WRITE and _is_in_a_while(later):
                polled[pair] = max(earlier.moment.time, polled.get(pair, 0))
                self._causality.learn(later.moment.rank, [earlier.moment])
            if earlier.moment.time <= polled.get(pair, 0):
                continue
            uses = {earlier.use, later.use}
            is_marker = self._size_of(path) == 0 and not uses & {Use.READ, Use.FILL}
            if not self._files[path].is_locked and not is_marker:
                raise _checks.failure("file-race", _describe(name_of(path), [earlier, later]))

    def _is_a_merge(self, path: str, listing: _Access, creation: _Access) -> bool:
        """Whether the program's own listing was meant to find the file.

        A poll lists again. If the file's maker lists the folder too, each may want only its own.
        """
        is_poll = self._sleeps[listing.moment.rank] > listing.sleeps or _is_in_a_while(listing)
        if is_poll or creation.moment.rank in self._folders[path].listings:
            return False
        # Imports list folders as well.
        return any(_LISTS.search(linecache.getline(*frame[:2])) for frame in listing.lines())

    def _are_ordered(self, file: _File, earlier: _Access, later: _Access) -> bool:
        rank = later.moment.rank
        # Whoever has seen a marker appear may remove it.
        slack = earlier.has_created and later.use is Use.REMOVE
        if self._causality.knows(rank, earlier.moment._replace(time=earlier.moment.time - slack)):
            return True
        read, change = (earlier, later) if earlier.use is Use.READ else (later, earlier)
        if read.use is not Use.READ or change.use is Use.WRITE:
            return False
        reader = read.moment.rank
        replacers = file.accesses.get(Use.REPLACE, {}).keys() - {change.moment.rank}
        if change.use is Use.REPLACE and replacers:
            return True  # Several ranks fill this cache, and any copy will do.
        is_poll = read.is_poll or self._sleeps[reader] > read.sleeps
        if is_poll and read is later:
            self._causality.learn(rank, [earlier.moment])
        return is_poll


def _is_in_a_while(access: _Access) -> bool:
    """Whether it is at the head of such a loop, or in a `try` just below that."""
    near = [(file, line - back) for file, line, _ in access.lines() for back in range(3)]
    return any(linecache.getline(*each).lstrip().startswith("while ") for each in near)


def _describe(path: str, accesses: Iterable[_Access]) -> str:
    states = {}
    uses = set()
    for access in accesses:
        place = words.place(access.lines()) or "\nin a process or a thread that runs no Python"
        one, several, rest = access.use.value
        states[access.moment.rank] = [(one, several, rest + place)]
        uses.add(access.use)
    if Use.READ in uses:
        fix = "Put a barrier between the two, or read only on the rank that writes, and broadcast."
    elif Use.REMOVE in uses or Use.LIST in uses:
        fix = "Put a barrier between the two."
    else:
        fix = "Write it on one rank only, give each rank a file of its own, or add a barrier."
    name = words.shortened(words.near(path))
    return f"two ranks use {name}, and no call orders them{words.listing(states)}\n{fix}"
