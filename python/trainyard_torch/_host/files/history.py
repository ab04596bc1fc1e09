"""Each change that a run has made to its private files, from which any state can be made again."""

import contextlib
import itertools
import os
import shutil
import stat
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ..causality import Moment
from .overlay import Overlay
from .stacks import Lines

# A kill does not cut one small write in two. Without `O_APPEND`, a small file may stand for a
# large one, as a test's checkpoint does.
_LEAST_TORN_BYTES = 64
_LEAST_TORN_BYTES_OF_A_LOG = 4096
# The times of the last so many entries of a state are in the order of their making.
_MOST_ORDERED = 200


class Entry(NamedTuple):
    """What is at a path."""

    # As in `st_mode`.
    mode: int
    # A file that begins with its contents, or the target of a link.
    source: str = ""
    size: int = 0
    # What a write in place has not yet overwritten.
    rest: "Entry | None" = None


class Author(Protocol):
    """A rank that changes files."""

    def now(self) -> "Time": ...


class Time(NamedTuple):
    # Each start of ranks has its own. What one does comes after all that an earlier one has done.
    era: object
    moment: Moment
    steps: int
    # The number of the rank's next call, as the setting `crash` counts them.
    next_call: int


class Change(NamedTuple):
    # It goes on from "rank 3 ", as "has removed", and comes before the path.
    what: str
    path: str
    # All of these change at once. None is a removal.
    entries: Mapping[str, Entry | None]
    time: Time
    lines: Lines

    def is_before(self, later: "Change") -> bool:
        """Whether it must have happened by then, given that it did here."""
        own, other = self.time.moment, later.time.moment
        if self.time.era is not later.time.era or own.rank == other.rank:
            return True
        return own.time <= other.clock.get(own.rank, 0)


@dataclass
class _Written:
    """A file that has been opened for writing."""

    author: Author
    lines: Lines
    appends: bool
    # The link in /proc by which the writer holds it.
    handle: str
    # Its size and its time when it was last copied.
    stamp: tuple[int, int]


class History:
    """Writes are not seen as they happen. Files are looked at before anything else changes."""

    def __init__(self, overlay: Overlay, folder: str) -> None:
        self.changes: list[Change] = []
        self._overlay = overlay
        self._folder = folder
        self._copies = itertools.count()
        self._entries: dict[str, Entry] = {}
        self._written: dict[str, _Written] = {}
        self._open: dict[str, None] = {}

    def note_opening(self, path: str, author: Author, lines: Lines, flags: int) -> None:
        """The writer has not yet got the file, which may have been created or emptied."""
        appends = bool(flags & os.O_APPEND)
        self._written[path] = _Written(author, lines, appends, "", self._stamp(path))
        self._open[path] = None
        if path not in self._entries and not flags & (os.O_CREAT | os.O_TRUNC):
            # The file is as it was, so this is no new state. The caller's log is opened like this.
            self._entries[path] = self._read(path)
        elif flags & os.O_TRUNC or path not in self._entries:
            what = (
                "has opened" if self._written[path].stamp[0] else "has just opened, and left empty,"
            )
            self._add(what, path, {path: self._read(path)}, author, lines)

    def note_handle(self, path: str, handle: str) -> None:
        self._written[path].handle = handle

    def note_making(self, what: str, path: str, author: Author, lines: Lines) -> None:
        self._add(what, path, {path: self._read(path)}, author, lines)

    def note_removal(self, path: str, author: Author, lines: Lines) -> None:
        self._written.pop(path, None)
        self._open.pop(path, None)
        self._add("has removed", path, {path: None}, author, lines)

    def note_rename(self, source: str, target: str, author: Author, lines: Lines) -> None:
        """Before the rename, the files in `source` must have been looked at."""
        entries: dict[str, Entry | None] = {}
        for path in self._overlay.tree(target):
            old = source + path.removeprefix(target)
            entries[path] = self._entries.get(old) or self._read(path)
            entries[old] = None
            self._written.pop(path, None)
            self._open.pop(path, None)
            if old in self._written:
                self._written[path] = self._written.pop(old)
                self._open.pop(old, None)
                self._open[path] = None
        self._add(f"has renamed {os.path.basename(source)} to", target, entries, author, lines)

    def look(self, under: str | None = None) -> None:
        """Notes what has been written to the files that are open, or to all `under` a path."""
        below = self._written if under == "/" else self._overlay.tree(under) if under else ()
        paths = [path for path in below if path in self._written]
        for path in dict.fromkeys([*self._open, *paths]):
            written = self._written[path]
            is_open = self._is_open(path)
            if (stamp := self._stamp(path)) != written.stamp:
                written.stamp = stamp
                self._note_contents(path, written, is_open)
            if not is_open:
                self._open.pop(path, None)

    def _is_open(self, path: str) -> bool:
        with contextlib.suppress(OSError):
            return os.path.samefile(self._written[path].handle, self._overlay.find(path))
        return False

    def _stamp(self, path: str) -> tuple[int, int]:
        status = os.lstat(self._overlay.find(path))
        return status.st_size, status.st_mtime_ns

    def _note_contents(self, path: str, written: _Written, is_open: bool) -> None:
        old = self._entries[path]
        has_grown = written.stamp[0] > old.size
        # A log that was copied whole each time would take time by the square of its length.
        if has_grown and (written.appends or is_open) and os.path.getsize(old.source) == old.size:
            with open(self._overlay.find(path), "rb") as file, open(old.source, "ab") as copy:
                file.seek(old.size)
                shutil.copyfileobj(file, copy)
                new = old._replace(size=copy.tell())
        else:
            new = self._read(path)
        start = old.size if has_grown else 0
        least = _LEAST_TORN_BYTES_OF_A_LOG if written.appends else _LEAST_TORN_BYTES
        if new.size - start >= least:
            half = new._replace(size=(start + new.size) // 2, rest=None if has_grown else old)
            self._add(
                "is half-way through writing", path, {path: half}, written.author, written.lines
            )
        self._add("has written", path, {path: new}, written.author, written.lines)

    def _read(self, path: str) -> Entry:
        where = self._overlay.find(path)
        mode = os.lstat(where).st_mode
        if stat.S_ISLNK(mode):
            return Entry(mode, os.readlink(where))
        if not stat.S_ISREG(mode):
            return Entry(mode)
        copy = shutil.copyfile(where, os.path.join(self._folder, str(next(self._copies))))
        return Entry(mode, copy, os.path.getsize(copy))

    def _add(
        self, what: str, path: str, entries: dict[str, Entry | None], author: Author, lines: Lines
    ) -> None:
        for changed, entry in entries.items():
            self._entries.pop(changed, None)
            if entry:
                self._entries[changed] = entry
        self.changes.append(Change(what, path, entries, author.now(), lines))


def restore(changes: Iterable[Change], overlay: Overlay) -> None:
    """Puts the files into the state that these changes leave."""
    state: dict[str, Entry | None] = {}
    for change in changes:
        for path, entry in change.entries.items():
            state.pop(path, None)
            state[path] = entry
    for path, entry in sorted(state.items()):
        if entry is not None:
            _make(overlay.clear(path), entry)
        else:
            overlay.discard(path)
    # Programs find their latest checkpoint by its time, or by that of its folder.
    last = 0
    for path in [path for path, entry in state.items() if entry][-_MOST_ORDERED:]:
        where = overlay.find(path)
        os.utime(where, follow_symlinks=False)
        # A file system's clock may tick only every few milliseconds.
        while os.lstat(where).st_mtime_ns <= last:
            os.utime(where, follow_symlinks=False)
        os.utime(os.path.dirname(where))
        last = os.lstat(os.path.dirname(where)).st_mtime_ns


def _make(where: str, entry: Entry) -> None:
    if stat.S_ISDIR(entry.mode):
        return os.mkdir(where, stat.S_IMODE(entry.mode))
    if stat.S_ISLNK(entry.mode):
        return os.symlink(entry.source, where)
    shutil.copyfile(entry.source, where)
    os.truncate(where, entry.size)
    if entry.rest and entry.rest.size > entry.size:
        with open(entry.rest.source, "rb") as old, open(where, "ab") as file:
            old.seek(entry.size)
            shutil.copyfileobj(old, file)
            file.truncate(entry.rest.size)
    os.chmod(where, stat.S_IMODE(entry.mode))
