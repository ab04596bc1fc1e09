"""Watches the files of one attempt's ranks."""

import contextlib
import errno
import math
import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from ... import _words as words
from ..._errors import Error, InvalidInput
from ..._frames import Frame
from ..._protocol import Watching
from ..._settings import Settings
from ..causality import Causality
from ..rank_process import RankProcess
from .disk import Disk
from .history import Time
from .operations import Operations
from .overlay import Unkeepable
from .races import Races
from .stacks import Stacks
from .supervisor import Request, Supervisor


@dataclass
class _Rank:
    now: Callable[[], Time]


class Watch:
    """`counts_of` gives the steps and the calls that a rank has made."""

    def __init__(
        self,
        settings: Settings,
        disk: Disk,
        scratch: str,
        causality: Causality,
        counts_of: Callable[[int], tuple[int, int]],
    ) -> None:
        self._settings = settings
        self._disk = disk
        self._scratch = scratch
        self._causality = causality
        self._counts_of = counts_of
        self._races = None
        if settings.size > 1 and "file-race" not in settings.allow:
            self._races = Races(causality, self._size_of)
        self._supervisor: Supervisor | None = None
        self._stacks: dict[int, Stacks] = {}
        self._operations: dict[int, Operations] = {}
        self._failure: Callable[[], Error] | None = None
        with disk.lock:
            # Ranks that a script has launched have a scratch folder of their own.
            disk.overlay.keep_real(scratch)
            disk.give_folders_to(settings)

    @property
    def has_checked(self) -> bool:
        return bool(self._races and self._races.has_checked)

    def prepare(self, rank: int) -> Watching | None:
        if not self._races and not self._disk.redirects:
            return None
        stacks = self._stacks[rank] = Stacks(os.path.join(self._scratch, uuid.uuid4().hex))
        return Watching(stacks.path, self._disk.redirects)

    def attach(self, rank: int, process: RankProcess) -> None:
        """The other half of this is `watch` in `_rank/files.py`."""
        if obstacle := process.receive(math.inf):
            if self._disk.redirects:
                raise InvalidInput(
                    "searches, dry runs and local disks need seccomp's notifications, of Linux "
                    f"5.19 or later, and here those cannot be used: {obstacle}. With "
                    'real_files=["/"] (--real-files /), explore, check_determinism and dry runs '
                    "change files for real."
                )
            return
        process.send(None)
        (listener,) = process.receive_descriptors(1)
        author = _Rank(
            lambda: Time(self._causality, self._causality.tick(rank), *self._counts_of(rank))
        )
        node = self._settings.node(rank).index
        operations = Operations(self._disk, node, rank, author, self._races, self._stacks[rank])
        self._operations[rank] = operations
        self._supervisor = self._supervisor or Supervisor()
        self._supervisor.add(listener, lambda request: self._serve(rank, request))
        process.send(None)

    def note_sleep(self, rank: int) -> None:
        if self._races:
            self._races.note_sleep(rank)

    def look(self, is_thorough: bool = False) -> None:
        """A rank has stopped. A file that is closed may still change, if it is mapped."""
        with self._disk.lock:
            if self._disk.history:
                self._disk.history.look(under="/" if is_thorough else None)

    def check(self, rank: int) -> None:
        """A rank has ended its turn."""
        self.look()
        with self._disk.lock:
            if self._failure:
                raise self._failure()
            if self._races and rank in self._operations:
                self._races.check(self._operations[rank].paths.as_seen)

    def close(self) -> None:
        if self._supervisor:
            self._supervisor.close()
        self.look(is_thorough=True)
        for stacks in self._stacks.values():
            stacks.close()

    def _serve(self, rank: int, request: Request) -> None:
        operations = self._operations[rank]
        with self._disk.lock:
            try:
                operations.serve(request)
            except Unkeepable as what:
                self._refuse(rank, str(what), request)
            except Exception as error:
                bug = Error(f"trainyard has a bug in its handling of files: {error!r}")
                bug.__cause__ = error
                self._failure = self._failure or (lambda: bug)
                request.fail(errno.EIO)

    def _refuse(self, rank: int, what: str, request: Request) -> None:
        """The program may swallow the error, so the run fails too."""
        lines: Callable[[], tuple[Frame, ...]] = tuple
        with contextlib.suppress(OSError):
            lines = self._operations[rank].lines()
        request.fail(errno.EROFS)

        def failure() -> Error:
            return Error(
                f"rank {rank} {what}. That was refused, as trainyard cannot keep it private to one "
                f"run or one node{words.indented_place(lines())}\n"
                "To allow it in a search, name a path above it in real_files (--real-files PATH). "
                "Runs then change the files there for real, and no crash tears them."
            )

        self._failure = self._failure or failure

    def _size_of(self, path: str) -> int | None:
        try:
            return os.path.getsize(self._disk.overlay.find(path))
        except OSError:
            return None
