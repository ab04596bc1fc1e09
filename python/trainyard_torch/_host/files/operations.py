"""Serves one rank's system calls on files, and tells those who watch them."""

import errno
import functools
import os
import socket
import stat
import struct
from collections.abc import Callable

from ... import _syscalls as syscalls
from .disk import Disk
from .history import Author, History
from .overlay import Unkeepable, is_librarys, is_the_systems
from .paths import Paths, Place
from .races import Races, Use
from .stacks import Lines, Stacks
from .supervisor import Request

# After so many stacks, a read gets one only if some rank has written the file. A dataset may
# have millions of files.
_MOST_STACKS = 1000
_RENAME_NOREPLACE = 1


class Operations:
    """Each method that is named in `_syscalls.py` answers its request, or raises `OSError`."""

    def __init__(
        self, disk: Disk, node: int, rank: int, author: Author, races: Races | None, stacks: Stacks
    ) -> None:
        self._disk = disk
        self._overlay = disk.overlay
        self._rank = rank
        self._author = author
        self._races = races
        self._stacks = stacks
        self.paths = Paths(
            disk.overlay, disk.local_disks, node, functools.partial(self._see, is_read=True)
        )
        self._lines: Lines | None = None

    def serve(self, request: Request) -> None:
        """It raises `Unkeepable` with the request unanswered."""
        self._request = request
        self._lines = None
        try:
            getattr(self, request.syscall.operation)(request)
        except _NoFile:
            request.proceed()
        except OSError as error:
            # The host may be unable to look into a program that the kernel can well serve.
            if self._disk.redirects:
                request.fail(error.errno or errno.EIO)
            else:
                request.proceed()

    def lines(self) -> Lines:
        """Those of the request that is being served, which must not have been answered."""
        self._lines = self._lines or self._stacks.take(self._request)
        return self._lines

    def open(self, request: Request) -> None:
        flags = request.value("flags", os.O_CREAT | os.O_WRONLY | os.O_TRUNC)
        # Before Linux 6.4, the kernel would create a file for these flags.
        if flags & os.O_CREAT and flags & os.O_DIRECTORY:
            raise OSError(errno.EINVAL, "")
        if flags & os.O_CREAT and request.text("path").endswith("/"):
            raise IsADirectoryError(errno.EISDIR, "")
        is_exclusive = flags & (os.O_CREAT | os.O_EXCL) == os.O_CREAT | os.O_EXCL
        may_write = flags & (os.O_ACCMODE | os.O_TRUNC | os.O_CREAT) and not flags & os.O_PATH
        place = self._place(
            follows=not is_exclusive and not flags & os.O_NOFOLLOW, is_read=not may_write
        )
        path, kind = place.path, self._overlay.kind(place.path)
        if kind and not is_exclusive and not flags & (os.O_ACCMODE | os.O_TRUNC):
            may_write = False
        history = None
        if flags & os.O_PATH:
            self._see(path)
            where = self._overlay.find(path) if self._overlay.is_replaced(path) else path
        elif kind == stat.S_IFDIR or flags & os.O_DIRECTORY:
            where = self._list(path)
            if self._races and kind == stat.S_IFDIR:
                self._races.note_listing(self._rank, path, self._lines_if_few(path + "/"))
        elif kind not in (0, stat.S_IFREG):
            # To open a pipe could block the host.
            if not place.is_direct and kind not in (stat.S_IFLNK, stat.S_IFCHR):
                raise Unkeepable(
                    f"opens {path}, which is not a regular file, through a private one"
                )
            where = self._overlay.find(path)
        elif may_write and (not is_exclusive if kind else flags & os.O_CREAT):
            where = self._for_writing(path, bool(kind), flags)
            history = self._history_of(path)
        else:
            where = self._for_reading(path, bool(kind), is_read=not may_write)
        if place.is_direct and where == path:
            return request.proceed()
        # The kernel hands over no descriptor that is only a path.
        descriptor = os.open(where, flags & ~os.O_PATH, request.value("mode") & 0o7777)
        try:
            if not kind:
                os.chmod(descriptor, request.mode())
            if history:
                history.note_opening(path, self._author, self.lines(), flags)
            number = request.give(descriptor, bool(flags & os.O_CLOEXEC))
            if history:
                history.note_handle(path, f"/proc/{request.thread}/fd/{number}")
        finally:
            os.close(descriptor)

    def look(self, request: Request) -> None:
        if not self._disk.redirects and not (self._races and self._races.has_seen_creations):
            raise _NoFile
        place = self._place(is_read=True)
        self._see(place.path)
        if self._races:
            self._races.note_look(self._rank, place.path, bool(self._overlay.kind(place.path)))
        self._repeat(place, self._overlay.find(place.path))

    def inspect(self, request: Request) -> None:
        place = self._place(is_read=True)
        self._see(place.path, is_read=self._overlay.kind(place.path) == stat.S_IFLNK)
        self._repeat(place, self._overlay.find(place.path))

    def amend(self, request: Request) -> None:
        """It changes a file's rights, owner, times or attributes."""
        place = self._place()
        where = self._overlay.for_changing(place.path)
        if request.has("path") or where == place.path:
            return self._repeat(place, where)
        descriptor = os.open(where, os.O_RDONLY)
        try:
            request.answer(request.repeat(where, descriptor))
        finally:
            os.close(descriptor)

    def truncate(self, request: Request) -> None:
        place = self._place()
        self._see(place.path, is_read=True)
        self._use(place.path, Use.WRITE, exists=True)
        cut = functools.partial(os.truncate, length=request.value("size"))
        self._make("has cut", place, self._overlay.for_changing, cut)

    def mkdir(self, request: Request) -> None:
        def make(where: str) -> None:
            os.mkdir(where)
            os.chmod(where, request.mode())

        place = self._place()
        if self._races and not self._overlay.kind(place.path):
            self._races.note_new_folder(self._rank, place.path)
        self._make("has made the folder", place, self._overlay.for_creating, make)

    def symlink(self, request: Request) -> None:
        place = self._place()
        if self._races and not self._overlay.kind(place.path):
            self._races.note_appearance(self._rank, place.path, self.lines())
        make = functools.partial(os.symlink, request.text("text"))
        self._make("has made the link", place, self._overlay.for_creating, make)

    def link(self, request: Request) -> None:
        source = self._place(
            follows=bool(request.value("flags") & syscalls.AT_SYMLINK_FOLLOW), needs_name=True
        )
        target = self._place("2")
        self._see(source.path, is_read=True)
        if self._overlay.kind(target.path):
            self._see(target.path)
            raise FileExistsError(errno.EEXIST, "")
        self._use(target.path, Use.REPLACE, exists=False)
        if self._is_plain(source) and self._is_plain(target):
            return request.proceed()
        old, new = self._overlay.for_moving(source.path, target.path)
        make = functools.partial(os.link, old, follow_symlinks=False)
        self._make("has made the link", target._replace(is_direct=False), lambda _: new, make)

    def unlink(self, request: Request) -> None:
        self._remove(self._place(), bool(request.value("flags") & syscalls.AT_REMOVEDIR))

    def rmdir(self, request: Request) -> None:
        self._remove(self._place(), is_folder=True)

    def rename(self, request: Request) -> None:
        source, target = self._place(), self._place("2")
        kind, replaced = map(self._overlay.kind, (source.path, target.path))
        flags = request.value("flags")
        self._see(source.path, is_read=True)
        if kind == stat.S_IFDIR or flags:
            self._list(target.path)
        if kind and not (replaced and flags & _RENAME_NOREPLACE):
            self._use(source.path, Use.REMOVE, exists=True)
            self._use(target.path, Use.REPLACE, bool(replaced))
            if self._races and kind == stat.S_IFDIR:
                moved = list(self._overlay.tree(source.path))
                self._races.note_move(self._rank, moved, target.path, self.lines())
        if self._is_plain(source) and self._is_plain(target):
            return request.proceed()
        # Programs expect a file system to refuse the other flags.
        if flags & ~_RENAME_NOREPLACE or flags and replaced:
            raise OSError(errno.EEXIST if flags == _RENAME_NOREPLACE else errno.EINVAL, "")
        if kind and source.path == target.path:
            return request.answer()
        if target.path.startswith(source.path + "/"):
            raise OSError(errno.EINVAL, "")
        if self._disk.node_folder_of(source.path) != self._disk.node_folder_of(target.path):
            raise OSError(errno.EXDEV, "")
        if history := self._history_of(source.path):
            history.look(under=source.path)
        os.rename(*self._overlay.for_moving(source.path, target.path))
        self._forget(source.path, target.path)
        if history:
            history.note_rename(source.path, target.path, self._author, self.lines())
        request.answer()

    def mknod(self, request: Request) -> None:
        self._require_real(self._place(), "makes the pipe or device")

    def bind(self, request: Request) -> None:
        address = request.read(request.value("in"), min(request.value("size") & 0xFFFF, 128))
        name = address[2:].partition(b"\0")[0]
        is_file = address[:2] == struct.pack("H", socket.AF_UNIX) and name
        path = os.fsdecode(name)
        place = (
            self.paths.resolve(request.thread, syscalls.AT_FDCWD, path, False) if is_file else None
        )
        if place is None:
            raise _NoFile
        self._require_real(place, "makes the socket")

    def enter(self, request: Request) -> None:
        """The host cannot make these calls for the thread."""
        place = self._place()
        if not self._overlay.kind(place.path):
            raise FileNotFoundError(errno.ENOENT, "")
        if not place.is_direct:
            raise Unkeepable(f"starts a program in or from {self.paths.as_seen(place.path)}")
        request.proceed()

    def getcwd(self, request: Request) -> None:
        folder = os.readlink(f"/proc/{request.thread}/cwd")
        seen = os.fsencode(self.paths.as_seen(folder)) + b"\0"
        if seen[:-1] == os.fsencode(folder):
            return request.proceed()
        if len(seen) > request.value("size"):
            raise OSError(errno.ERANGE, "")
        request.write(request.value("out"), seen)
        request.answer(len(seen))

    def lock(self, request: Request) -> None:
        if self._races:
            self._races.note_lock(self._rank, self._place().path, is_of_contents=True)
        request.proceed()

    def _place(
        self,
        suffix: str = "",
        follows: bool | None = None,
        is_read: bool = False,
        needs_name: bool = False,
    ) -> Place:
        """Raises `_NoFile` for what is left to the kernel."""
        request = self._request
        at = request.value("fd", request.value("at" + suffix, syscalls.AT_FDCWD))
        path = request.text("path" + suffix) if request.value("path" + suffix) else None
        flags = request.value("follow")
        if (
            path == ""
            and not (flags | needs_name * request.value("flags")) & syscalls.AT_EMPTY_PATH
        ):
            raise FileNotFoundError(errno.ENOENT, "")
        # Imports make most of all calls.
        if is_read and path and path.startswith("/") and "/../" not in path:
            if is_librarys(path) and not self._overlay.has_changed_a_library:
                raise _NoFile
            if is_the_systems(path) and "/fd/" not in path and "/cwd" not in path:
                raise _NoFile
        if follows is None:
            follows = request.syscall.follows and not flags & syscalls.AT_SYMLINK_NOFOLLOW
        place = self.paths.resolve(request.thread, at, path or "", follows)
        if place is None and needs_name and not self._is_plain(self._place("2")):
            raise Unkeepable(f"gives {self._place('2').path} to a file that has no name")
        if place is None:
            raise _NoFile
        return place

    def _is_plain(self, place: Place) -> bool:
        return place.is_direct and self._overlay.is_real(place.path)

    def _require_real(self, place: Place, what: str) -> None:
        if not self._is_plain(place):
            raise Unkeepable(f"{what} {self.paths.as_seen(place.path)}")
        self._request.proceed()

    def _repeat(self, place: Place, where: str) -> None:
        if place.is_direct and where == place.path:
            return self._request.proceed()
        self._request.answer(self._request.repeat(where))

    def _list(self, path: str) -> str:
        self._see(path)
        if self._disk.looks and path not in self._disk.looks.replaced:
            self._disk.looks.listed.add(path.rstrip("/"))
        return self._overlay.for_listing(path)

    def _is_empty_folder(self, path: str) -> bool:
        return self._overlay.kind(path) == stat.S_IFDIR and not self._overlay.names(path)

    def _for_reading(self, path: str, exists: bool, is_read: bool) -> str:
        """Without `is_read`, this is an opening for writing that is going to fail."""
        self._see(path, is_read)
        if exists and is_read:
            self._note_resuming(path)
            self._use(path, Use.READ, exists)
        elif self._races and not exists:
            self._races.note_miss(self._rank, path)
        elif self._races:
            self._races.note_look(self._rank, path, exists)
        return self._overlay.find(path)

    def _for_writing(self, path: str, exists: bool, flags: int) -> str:
        empties = bool(flags & os.O_TRUNC)
        use = Use.WRITE if empties or flags & os.O_EXCL else Use.UPDATE
        use = Use.APPEND if flags & os.O_APPEND and not empties else use
        if flags & os.O_EXCL or not flags & os.O_CREAT:
            self._see(path)
        if empties or flags & os.O_EXCL:
            self._forget(path)
        elif use is Use.UPDATE or flags & os.O_RDWR:
            self._see(path, is_read=True)
            self._note_resuming(path)
        if self._races and flags & os.O_EXCL:
            self._races.note_lock(self._rank, path, is_of_contents=False)
        self._use(path, use, exists)
        if history := self._history_of(path):
            history.look()
        if not exists:
            return self._overlay.for_creating(path)
        if not os.access(self._overlay.find(path), os.W_OK):
            raise PermissionError(errno.EACCES, "")
        return self._overlay.for_changing(path, keeps_contents=not empties)

    def _make(
        self, what: str, place: Place, locate: Callable[[str], str], make: Callable[[str], None]
    ) -> None:
        self._see(place.path)
        if self._is_plain(place):
            return self._request.proceed()
        if history := self._history_of(place.path):
            history.look()
        make(locate(place.path))
        self._forget(place.path)
        if history:
            history.note_making(what, place.path, self._author, self.lines())
        self._request.answer()

    def _remove(self, place: Place, is_folder: bool) -> None:
        path = place.path
        self._see(path)
        if is_folder:
            self._list(path)
            if self._races and self._is_empty_folder(path):
                self._races.note_folder_removal(self._rank, path, self.lines())
        elif self._overlay.kind(path) == stat.S_IFREG:
            self._use(path, Use.REMOVE, exists=True)
        if self._is_plain(place):
            return self._request.proceed()
        if history := self._history_of(path):
            history.look()
        self._overlay.remove(path, is_folder)
        self._forget(path)
        if history:
            history.note_removal(path, self._author, self.lines())
        self._request.answer()

    def _use(self, path: str, use: Use, exists: bool) -> None:
        races = self._races
        if races and races.is_of_interest(path):
            is_worth_it = use is not Use.READ or races.is_written(path)
            lines = self.lines() if is_worth_it else self._lines_if_few(path)
            races.note_use(self._rank, path, use, exists, lines)

    def _lines_if_few(self, path: str) -> Lines:
        is_of_interest = self._races and self._races.is_of_interest(path)
        return self.lines() if is_of_interest and len(self._stacks) < _MOST_STACKS else tuple

    def _see(self, path: str, is_read: bool = False) -> None:
        if self._disk.looks:
            self._disk.looks.note(path, is_read)

    def _note_resuming(self, path: str) -> None:
        looks = self._disk.looks
        if looks and path not in looks.replaced:
            looks.has_read |= self._overlay.is_replaced(path) and "/__pycache__/" not in path

    def _forget(self, *paths: str) -> None:
        if self._disk.looks:
            self._disk.looks.replaced.update(paths)

    def _history_of(self, path: str) -> History | None:
        return None if self._overlay.is_real(path) else self._disk.history


class _NoFile(Exception):
    """The call is the kernel's business alone."""
