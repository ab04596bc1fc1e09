"""One start of all ranks: it runs each when the simulator says so, and keeps what they leave."""

import contextlib
import hashlib
import os
import pickle
import re
import sys
import time
import zlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from .._errors import Error
from .._native import MemoryFile, Received
from .._protocol import (
    IDLE_VERBS,
    Call,
    Crashed,
    Fetch,
    Raised,
    Returned,
    Setup,
    StoreRequest,
    Turn,
)
from .._settings import Settings
from . import diagnosis
from .fork_server import ForkServer
from .ledger import Ledger
from .output import Printer
from .rank_process import RankProcess, parse_stacks
from .stores import Stores
from .watchdog import Watchdog

if TYPE_CHECKING:
    from .._native import Finished

_ADDRESS = re.compile(rb"[0-9]{8,15}")


@dataclass(frozen=True)
class Plan:
    """What sets one job of a cluster apart from another."""

    # Jobs with different salts give their ranks' generators different seeds.
    salt: int = 0
    restarts: int = 0
    # A rank, and the number of the call before which it crashes.
    crash: tuple[int, int] | None = None
    is_exploring: bool = False
    keeps_journal: bool = False
    # Whether what the ranks print is shown only if the job fails.
    is_quiet: bool = False


class JournalEntry(NamedTuple):
    rank: int
    call: Call
    digest: int

    @property
    def stream(self) -> tuple[int, int]:
        return self.rank, hash(self.call.group)


class PlannedCrash(Exception):
    """Ends a job whose rank has reached `Plan.crash`."""


class Job:
    def __init__(
        self, server: ForkServer, settings: Settings, plan: Plan, folder: str, pickled: bytes | None
    ) -> None:
        """`pickled` is the function, if ranks are new interpreters."""
        self.ledger = Ledger(settings.size)
        self.printer = Printer(holds_back=plan.is_quiet)
        self.returned: dict[int, Returned] = {}
        self.crashed: Crashed | None = None
        self.journal: list[JournalEntry] = []
        self.coverage: list[bytes] = []
        self.folder = folder
        self._server, self._settings, self._plan, self._pickled = server, settings, plan, pickled
        self._processes: dict[int, RankProcess] = {}
        self._stores = Stores()
        self.memory = MemoryFile()
        self._received: dict[tuple[int, int], Received] = {}
        self._watchdog = Watchdog(self.ledger, settings.wall_limit)

    def resume(self, rank: int, now: float, replies: list["Finished"]) -> Turn | None:
        """Runs a rank until it has to wait, or with None until it has returned."""
        self.ledger.now = now
        state = self.ledger.ranks[rank]
        for reply in replies:
            if reply[0] in state.unfinished and state.unfinished[reply[0]].verb not in IDLE_VERBS:
                self._watchdog.note_progress()
            if calls := self.ledger.note_reply(rank, reply):
                raise diagnosis.wrong_size(calls)
            if any(reply[2].sizes):
                self._received[rank, reply[0]] = reply[2]
        if rank in self._processes:
            self._processes[rank].send(
                (now, [(*reply[:2], sum(reply[2].sizes)) for reply in replies])
            )
        else:
            self._start(rank)
        message = self._next_message(rank)
        if isinstance(message, Turn):
            return self._accept(rank, message)
        if isinstance(message, Crashed):
            self.crashed = message
            raise PlannedCrash
        if message.coverage:
            self.coverage.append(message.coverage)
        if isinstance(message, Raised):
            raise diagnosis.raised(rank, message)
        self.returned[rank] = message
        state.has_returned, state.waits = True, []
        self._watchdog.note_progress()
        return None

    def outputs(self) -> list[Any]:
        outputs = []
        for rank in range(self._settings.size):
            try:
                outputs.append(pickle.loads(self.returned[rank].pickled))
            except Exception as error:
                raise Error(f"what rank {rank} returned cannot be unpickled: {error!r}") from error
        return outputs

    def close(self) -> None:
        processes, self._processes = self._processes.values(), {}
        try:
            # An interrupted server stops the ranks by itself.
            with contextlib.suppress(Error):
                for process in processes:
                    process.stop()
        finally:
            self._received.clear()
            vars(self).pop("memory", None)
            for process in processes:
                process.close()

    def _start(self, rank: int) -> None:
        settings, plan = self._settings, self._plan
        seed = hashlib.sha256(repr((settings.seed, plan.salt, rank)).encode()).digest()[:4]
        setup = Setup(
            rank,
            settings.size,
            settings.environment(rank, plan.restarts) | {"TRAINYARD_DIR": self.folder},
            int.from_bytes(seed, "little"),
            plan.is_exploring,
            plan.crash[1] if plan.crash and plan.crash[0] == rank else None,
        )
        try:
            process = self._processes[rank] = RankProcess(
                self._server, setup, self.memory.descriptor, self.printer
            )
        except OSError as error:
            raise Error(
                f"rank {rank} cannot be started: {error}. Each rank takes a process and three "
                "open files; see `ulimit -a`."
            ) from None
        if self._pickled is not None:
            process.send((setup, sys.argv, self._pickled, settings.fake_cuda))

    def _next_message(self, rank: int) -> Turn | Returned | Raised | Crashed:
        process, limit = self._processes[rank], self._settings.wall_limit
        deadline = time.monotonic() + limit
        try:
            while isinstance(message := process.receive(deadline), StoreRequest | Fetch):
                if isinstance(message, Fetch):
                    self.memory.write(self._received.pop((rank, message.call)), message.offset)
                    process.send(None)
                    continue
                process.send(self._stores.serve(message))
                if time.monotonic() > deadline:
                    raise TimeoutError
            return message
        except TimeoutError:
            raise diagnosis.endless_computing(rank, process.stacks(), limit) from None
        except EOFError:
            status = process.stop()
        if status == 0 and self._settings.is_script:
            return Returned(pickle.dumps(None), 0, None)
        last_words, _, fatal = process.last_errors().partition("Fatal Python error")
        state = self.ledger.ranks[rank]
        raise diagnosis.died(rank, state, status, parse_stacks(fatal), last_words if fatal else "")

    def _accept(self, rank: int, turn: Turn) -> Turn:
        self.ledger.note_turn(rank, turn)
        self._watchdog.note_turn(rank, turn)
        for index, call in enumerate(turn.calls):
            if call.key:
                turn.calls[index] = call._replace(signal=self._stores.signal_for(*call.key))
            elif self._plan.keeps_journal and call.verb not in IDLE_VERBS:
                self.journal.append(JournalEntry(rank, call, _digest(call, self.memory.descriptor)))
        return turn


def _digest(call: Call, memory: int) -> int:
    """A hash of the data of a call, without what rightly differs from run to run."""
    parts = [os.pread(memory, sum(call.sizes), call.offset)]
    if "object" in call.origin.api:
        # A pickled tensor names its storage by its address. Libraries send ids and paths.
        parts = [_ADDRESS.sub(b"", part) for part in parts if call.origin.is_direct]
    return hash((call.seconds, *map(zlib.crc32, parts)))
