"""Finds the file that a thread on some node means by a path."""

import errno
import os
import stat
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..._syscalls import AT_FDCWD
from .overlay import Overlay, is_the_systems, is_within

_MOST_LINKS = 40


class Place(NamedTuple):
    # As an `Overlay` takes it.
    path: str
    # Whether the kernel would come to this path too, by the one that the thread has given.
    is_direct: bool


def folder_of_node(disk: str, node: int) -> str:
    return f"{disk}/node-{node}"


class Paths:
    """`on_way` is told of each link that is followed, and of each folder that is missing."""

    def __init__(
        self, overlay: Overlay, disks: Sequence[str], node: int, on_way: Callable[[str], None]
    ) -> None:
        self._overlay = overlay
        self._own_folders = {disk: folder_of_node(disk, node) for disk in disks}
        self._on_way = on_way

    def resolve(self, thread: int, at: int, path: str, follows: bool) -> Place | None:
        """It gives None for a device or a pipe that the kernel would come to by itself."""
        current, is_direct = "", True
        if not path.startswith("/"):
            start = self._target(f"/proc/{thread}/{'cwd' if at == AT_FDCWD else f'fd/{at}'}")
            if start is None:
                return None
            current = self.as_seen(start).rstrip("/")
            is_direct = self._on_disk(current) == start.rstrip("/")
        names = path.split("/")[::-1]
        links = 0
        while names:
            name = names.pop()
            if name in ("", ".", ".."):
                if path and current and (name or not names):
                    self._require_folder(current, may_be_missing=not name)
                current = current.rpartition("/")[0] if name == ".." else current
                continue
            if current == "/proc" and name in ("self", "thread-self"):
                name = str(thread)
            step = f"{current}/{name}"
            on_disk = self._on_disk(step)
            is_replaced = self._overlay.is_replaced(on_disk)
            is_direct &= on_disk == step and not is_replaced
            target = None
            if names or follows:
                target = self._link_at(on_disk, is_replaced, is_last=not names)
            if target is None:
                current = step
                continue
            if step.startswith("/proc/"):
                if (opened := self._target(step)) is None:
                    return None if is_direct else Place(step, False)
                target = self.as_seen(opened)
            if (links := links + 1) > _MOST_LINKS:
                raise OSError(errno.ELOOP, "")
            current = "" if target.startswith("/") else current
            names += target.split("/")[::-1]
        found = self._on_disk(current) or "/"
        return None if is_direct and is_the_systems(found) else Place(found, is_direct)

    def as_seen(self, path: str) -> str:
        """The name that the program has for what lies at a path on the disk."""
        if self._overlay.root and is_within(path, self._overlay.root):
            path = path.removeprefix(self._overlay.root) or "/"
        for disk, own in self._own_folders.items():
            if is_within(path, own):
                return disk + path.removeprefix(own)
        return path

    def _on_disk(self, path: str) -> str:
        for disk, own in self._own_folders.items():
            if is_within(path, disk):
                return own + path.removeprefix(disk)
        return path

    def _require_folder(self, path: str, may_be_missing: bool) -> None:
        kind = self._overlay.kind(self._on_disk(path))
        if kind != stat.S_IFDIR and (kind or not may_be_missing):
            raise OSError(errno.ENOTDIR if kind else errno.ENOENT, "")

    def _link_at(self, path: str, is_replaced: bool, is_last: bool) -> str | None:
        try:
            target = os.readlink(self._overlay.root + path if is_replaced else path)
        except OSError as error:
            if error.errno == errno.ENOENT and not is_last:
                self._on_way(path)
            return None
        self._on_way(path)
        return target

    def _target(self, link: str) -> str | None:
        """The file that one of /proc's links leads to, if that has a name."""
        try:
            target = os.readlink(link)
            if target.endswith(" (deleted)") and not os.path.lexists(target):
                # From a folder that is gone, `..` still leads somewhere.
                return target.removesuffix(" (deleted)") if os.path.isdir(link) else None
        except FileNotFoundError:
            return None
        return target if target.startswith("/") else None
