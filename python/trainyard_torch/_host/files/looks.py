"""What a restart has learnt of the files that it found. States that are alike in that are one."""

import stat
from collections.abc import Iterable
from dataclasses import dataclass, field
from os.path import lexists

from .history import Change, Entry


@dataclass
class Looks:
    # The paths whose contents it has read, those of which it has seen only the type and whether
    # they are empty, and the folders that it has listed.
    read: set[str] = field(default_factory=set)
    seen: set[str] = field(default_factory=set)
    listed: set[str] = field(default_factory=set)
    # What it has itself replaced says nothing more of the files that it found.
    replaced: set[str] = field(default_factory=set)
    # Whether it has opened a file of the crashed run's to read it.
    has_read: bool = False

    def note(self, path: str, is_read: bool = False) -> None:
        if path not in self.replaced:
            (self.read if is_read else self.seen).add(path)

    def update(self, other: "Looks") -> None:
        self.read |= other.read
        self.seen |= other.seen
        self.listed |= other.listed

    def notices(self, path: str) -> bool:
        return path in self.read or path in self.seen or path.rpartition("/")[0] in self.listed

    def view(self, path: str, entry: Entry | None) -> object:
        """All that it could tell of what is at a path."""
        if entry is None or stat.S_ISDIR(entry.mode):
            return entry and "folder"
        if path in self.read:
            return entry if entry.size or stat.S_ISLNK(entry.mode) else "empty"
        return ("file", path in self.seen and entry.size > 0)

    def picture(self, changes: Iterable[Change]) -> frozenset[tuple[str, object]]:
        """All that it could tell of the state that these changes leave."""
        views = {}
        for change in changes:
            for path, entry in change.entries.items():
                if self.notices(path):
                    views[path] = self.view(path, entry)
        return frozenset((path, view) for path, view in views.items() if view or lexists(path))
