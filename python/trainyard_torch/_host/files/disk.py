"""The files of one run, which outlast its restarts."""

import contextlib
import os
import re
import shutil
import stat
import tempfile
import threading

from ..._errors import InvalidInput
from ..._settings import Settings
from .history import History
from .looks import Looks
from .overlay import MOST_COPIED_BYTES, Overlay, is_within, remove_tree
from .paths import folder_of_node


class Disk:
    def __init__(self, overlay: Overlay, folder: str, local_disks: tuple[str, ...]) -> None:
        self.overlay = overlay
        # This is TRAINYARD_DIR.
        self.folder = folder
        self.local_disks = local_disks
        # A search for crashes sets the first for the run without one, and the second for a restart.
        self.history: History | None = None
        self.looks: Looks | None = None
        # It is held while the files, or what is noted of them, are used.
        self.lock = threading.RLock()

    @classmethod
    def real(cls, settings: Settings, scratch: str) -> "Disk":
        folder = tempfile.mkdtemp(prefix="run-", dir=scratch)
        return cls(Overlay("", ["/"]), folder, settings.local_disks)

    @classmethod
    def private(cls, settings: Settings, scratch: str) -> "Disk":
        """All private disks in one `scratch` have the same `folder`, and see it empty."""
        folder = os.path.join(scratch, "run")
        os.makedirs(folder, exist_ok=True)
        root = tempfile.mkdtemp(prefix="files-", dir=scratch)
        overlay = Overlay(root, [*settings.real_files, scratch], private=folder)
        disk = cls(overlay, folder, settings.local_disks)
        # The state that a crash has left is laid over these.
        disk.give_folders_to(settings)
        return disk

    @property
    def is_private(self) -> bool:
        return bool(self.overlay.root)

    @property
    def redirects(self) -> bool:
        return bool(self.local_disks) or self.is_private

    def copy(self) -> "Disk":
        root = tempfile.mkdtemp(prefix="files-", dir=os.path.dirname(self.overlay.root))
        with self.lock:
            return Disk(self.overlay.copy(root), self.folder, self.local_disks)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            remove_tree(self.overlay.root or self.folder)

    def node_folder_of(self, path: str) -> str | None:
        return next((disk for disk in self.local_disks if is_within(path, disk)), None)

    def give_folders_to(self, settings: Settings) -> None:
        """A node's folder on a local disk begins as a copy of what lies beside it."""
        overlay = self.overlay
        for disk in self.local_disks:
            folders = [folder_of_node(disk, node) for node in range(settings.node(0).count)]
            missing = [folder for folder in folders if not overlay.kind(folder)]
            names = os.listdir(disk) if missing else []
            shared = [name for name in names if not re.fullmatch("node-[0-9]+", name)]
            paths = [path for name in shared for path in overlay.tree(f"{disk}/{name}")]
            size = sum(os.lstat(path).st_size for path in paths) * len(missing)
            if size > MOST_COPIED_BYTES:
                raise InvalidInput(
                    f"the nodes' copies of the local disk {disk} would take {size / 2**30:.1f} "
                    f"GiB, which is over the limit of {MOST_COPIED_BYTES >> 30} GiB. Keep the data "
                    "outside it."
                )
            try:
                for folder in missing:
                    os.mkdir(overlay.for_creating(folder))
                    for path in paths:
                        _copy(path, overlay.for_creating(folder + path.removeprefix(disk)))
            except OSError as error:
                raise InvalidInput(f"a node's folder cannot be made in {disk}: {error}") from None


def _copy(path: str, copy: str) -> None:
    """Pipes and sockets are left out."""
    if stat.S_ISDIR(mode := os.lstat(path).st_mode):
        os.mkdir(copy)
    elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
        shutil.copy2(path, copy, follow_symlinks=False)
