"""One run's view of the files: the user's as they are, under the run's own changes.

The changes lie in a folder that mirrors the whole tree. Paths here are absolute, with no link in
them. Each method raises the `OSError` that its system call would.
"""

import contextlib
import copy
import errno
import os
import re
import shutil
import stat
import sys
import sysconfig
from collections.abc import Collection, Iterator

# A run that changes a file of the user's in place, or renames it, first copies it.
MOST_COPIED_BYTES = 2 << 30

_STANDARD_LIBRARY = os.path.realpath(sysconfig.get_path("stdlib")) + "/"
# The files through which processes share memory and sockets.
_SHARED = re.compile(r"/dev/shm/(sem\.|torch_|psm_|pym-|__KMP_)[^/]*$|.*/pymp-[^/]+(/[^/]+)?$")
# Python writes it under a name with a number, and renames it.
_BYTECODE = re.compile(r"\.pyc(\.[0-9]+)?$")


class Unkeepable(Exception):
    """A change that cannot be kept private. Its text goes on from "rank 3 "."""


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def is_the_systems(path: str) -> bool:
    return path.startswith(("/proc/", "/sys/", "/dev/")) and not path.startswith("/dev/shm/")


def is_librarys(path: str) -> bool:
    """Whether it belongs to an installed package, or is a cache of compiled ones."""
    if "/site-packages/" in path or "/dist-packages/" in path or path.startswith(_STANDARD_LIBRARY):
        return True
    return _is_under_pycache_prefix(path) and bool(_BYTECODE.search(path))


def _is_under_pycache_prefix(path: str) -> bool:
    """The user's files may lie there too, if it is a folder such as /tmp."""
    return is_within(path, sys.pycache_prefix or "\0")


def _error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


class Overlay:
    """Changes under the `real` paths are made for real, except under `private`."""

    def __init__(self, root: str, real: Collection[str], private: str = "") -> None:
        self.root = root
        self._real = set(real)
        self._private = private
        # These paths, and all below them, are as they are under `root`, or else do not exist.
        self._replaced: set[str] = set()
        # The user's folders in which entries are replaced, and whether all others are listed there.
        self._changed_folders: dict[str, bool] = {}
        self.has_changed_a_library = False

    def copy(self, root: str) -> "Overlay":
        if os.path.isdir(self.root):
            shutil.copytree(self.root, root, symlinks=True, dirs_exist_ok=True)
        twin = copy.deepcopy(self)
        twin.root = root
        return twin

    def keep_real(self, folder: str) -> None:
        self._real.add(folder)

    def is_real(self, path: str) -> bool:
        if self._private and is_within(path, self._private):
            return False
        if any(is_within(path, folder) for folder in self._real) or _SHARED.match(path):
            return True
        if is_the_systems(path):
            return True
        if self.is_replaced(path):
            return False
        if _is_under_pycache_prefix(path):
            source = path.removeprefix((sys.pycache_prefix or "").rstrip("/"))
            if _BYTECODE.search(path) or os.path.isdir(source) and not os.path.lexists(path):
                return True
        return "/__pycache__" in path and is_librarys(path)

    def is_replaced(self, path: str) -> bool:
        while self._replaced and path:
            if path in self._replaced:
                return True
            path = path.rpartition("/")[0]
        return False

    def find(self, path: str) -> str:
        """Where it lies on the disk, or would."""
        return self.root + path if path in self._changed_folders or self.is_replaced(path) else path

    def kind(self, path: str) -> int:
        """The type as in `stat.S_IFREG`, or 0 if nothing is there."""
        try:
            return stat.S_IFMT(os.lstat(self.find(path)).st_mode)
        except (FileNotFoundError, NotADirectoryError):
            return 0

    def for_listing(self, path: str) -> str:
        """A changed folder gets an empty stand-in for each of the user's entries."""
        if self._changed_folders.get(path) is False and not self.is_replaced(path):
            self._changed_folders[path] = True
            with _unnoticed_in(self.root + path):
                for entry in os.scandir(path):
                    if entry.path not in self._replaced:
                        _make_stand_in(entry, self.root + entry.path)
        return self.find(path)

    def names(self, path: str) -> list[str]:
        return sorted(os.listdir(self.for_listing(path)))

    def tree(self, path: str) -> Iterator[str]:
        """The path and all below it, each folder before its entries."""
        yield path
        if self.kind(path) == stat.S_IFDIR:
            for name in self.names(path):
                yield from self.tree(f"{path}/{name}")

    def for_creating(self, path: str) -> str:
        """Where to make something at a path that has nothing."""
        if self.is_real(path):
            return path
        self._check_folder_of(path)
        if self.kind(path):
            raise _error(errno.EEXIST)
        self._replace(path)
        return self.root + path

    def for_changing(self, path: str, keeps_contents: bool = True) -> str:
        """Where to change what is at a path."""
        kind = self.kind(path)
        if self.is_real(path) or self.is_replaced(path) or not kind:
            return self.find(path)
        if kind == stat.S_IFDIR:
            self._change_folder(path)
            # Its new rights may keep the host from listing it later.
            self.for_listing(path)
        else:
            self._copy([path], keeps_contents)
        return self.root + path

    def remove(self, path: str, is_folder: bool) -> None:
        if self.is_real(path) or self.is_replaced(path) or not self.kind(path):
            return (os.rmdir if is_folder else os.unlink)(self.find(path))
        self._check_folder_of(path)
        if is_folder != (self.kind(path) == stat.S_IFDIR):
            raise _error(errno.ENOTDIR if is_folder else errno.EISDIR)
        if is_folder and self.names(path):
            raise _error(errno.ENOTEMPTY)
        self._replace(path)
        os.utime(self.root + os.path.dirname(path))

    def clear(self, path: str) -> str:
        """Removes whatever is at a path, makes the folders above it, and says where it lies."""
        folder = os.path.dirname(path)
        if not self._is_folder(folder):
            os.mkdir(self.clear(folder))
        self._replace(path)
        remove_tree(self.root + path)
        return self.root + path

    def discard(self, path: str) -> None:
        """Removes whatever is at a path. Nothing is there if a link has replaced a folder above."""
        if self._is_folder(os.path.dirname(path)) and self.kind(path):
            self.clear(path)

    def _is_folder(self, path: str) -> bool:
        """A link on the way could lead out of `root`, to the user's files."""
        above = os.path.dirname(path)
        return above == path or self._is_folder(above) and self.kind(path) == stat.S_IFDIR

    def for_moving(self, source: str, target: str) -> tuple[str, str]:
        """Where to rename or link one path to another, which may have something."""
        if self.is_real(source) and self.is_real(target):
            return source, target
        if not self.kind(source):
            raise _error(errno.ENOENT)
        self._check_folder_of(target)
        if self._device(source) != self._device(target):
            raise _error(errno.EXDEV)
        if self.is_real(source) or self.is_real(target):
            raise Unkeepable(f"moves {source} to {target}, of which only one is among real_files")
        if not self.is_replaced(source):
            self._check_folder_of(source)
            self._copy(list(self.tree(source)), keeps_contents=True)
        kind = self.kind(target)
        if kind == stat.S_IFDIR and self.names(target):
            is_folder = self.kind(source) == stat.S_IFDIR
            raise _error(errno.ENOTEMPTY if is_folder else errno.EISDIR)
        if kind and (kind == stat.S_IFDIR) != (self.kind(source) == stat.S_IFDIR):
            raise _error(errno.EISDIR if kind == stat.S_IFDIR else errno.ENOTDIR)
        self._replace(target)
        return self.root + source, self.root + target

    def _check_folder_of(self, path: str) -> None:
        folder = os.path.dirname(path)
        if (kind := self.kind(folder)) != stat.S_IFDIR:
            raise _error(errno.ENOTDIR if kind else errno.ENOENT)
        # The copy of another user's folder has that folder's rights, but not its owner.
        is_own = self.is_replaced(folder) or os.stat(folder).st_uid == os.geteuid()
        if not os.access(self.find(folder) if is_own else folder, os.W_OK):
            raise _error(errno.EACCES)

    def _device(self, path: str) -> int:
        """The file system on which a real run would have it."""
        path = os.path.dirname(path)
        while self.is_replaced(path):
            path = os.path.dirname(path)
        return os.stat(path).st_dev

    def _change_folder(self, folder: str) -> None:
        if folder not in self._changed_folders:
            self._mirror(folder)
            if os.path.isdir(folder):
                shutil.copystat(folder, self.root + folder)
            self._changed_folders[folder] = False

    def _mirror(self, folder: str) -> None:
        if not os.path.isdir(self.root + folder):
            self._mirror(above := os.path.dirname(folder))
            with _unnoticed_in(self.root + above):
                os.mkdir(self.root + folder)

    def _replace(self, path: str) -> None:
        """If it was the user's, nothing is at this path afterwards."""
        if not self.is_replaced(path):
            self._change_folder(folder := os.path.dirname(path))
            with _unnoticed_in(self.root + folder):
                remove_tree(self.root + path)
            self._replaced.add(path)
            self.has_changed_a_library |= is_librarys(path)

    def _copy(self, tree: list[str], keeps_contents: bool) -> None:
        users = [path for path in tree if not self.is_replaced(path)]
        statuses = {path: os.lstat(path) for path in users}
        size = sum(status.st_size for status in statuses.values()) * keeps_contents
        if size > MOST_COPIED_BYTES:
            raise Unkeepable(
                f"changes {tree[0]}, of which each run would need a copy, and {size / 2**30:.1f} "
                f"GiB is over the limit of {MOST_COPIED_BYTES >> 30} GiB. If it only reads it, "
                "open it read-only"
            )
        for path, status in statuses.items():
            if stat.S_ISDIR(status.st_mode):
                self._change_folder(path)
            elif not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
                raise Unkeepable(f"changes {path}, which is not a regular file")
            else:
                self._replace(path)
                with _unnoticed_in(os.path.dirname(own := self.root + path)):
                    if keeps_contents:
                        shutil.copy2(path, own, follow_symlinks=False)
                    else:
                        open(own, "x").close()
                        shutil.copymode(path, own)
        if stat.S_ISDIR(statuses[tree[0]].st_mode):
            self._change_folder(os.path.dirname(tree[0]))
            self._replaced.add(tree[0])


def remove_tree(path: str) -> None:
    """Unlike `shutil.rmtree`, it also takes a file, nothing, or folders that are read-only."""
    # Several fork servers may be removing one folder.
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if stat.S_ISDIR(os.lstat(path).st_mode):
            os.chmod(path, stat.S_IRWXU)
            for name in os.listdir(path):
                remove_tree(f"{path}/{name}")
            os.rmdir(path)
        else:
            os.unlink(path)


def _make_stand_in(entry: os.DirEntry[str], stand_in: str) -> None:
    with contextlib.suppress(FileExistsError):
        if entry.is_symlink():
            os.symlink(os.readlink(entry.path), stand_in)
        elif entry.is_dir():
            os.mkdir(stand_in)
        else:
            open(stand_in, "x").close()


@contextlib.contextmanager
def _unnoticed_in(folder: str) -> Iterator[None]:
    """The overlay's own work in a folder needs no rights to it, and leaves its times alone."""
    status = os.stat(folder)
    os.chmod(folder, stat.S_IRWXU)
    try:
        yield
    finally:
        os.chmod(folder, stat.S_IMODE(status.st_mode))
        os.utime(folder, ns=(status.st_atime_ns, status.st_mtime_ns))
