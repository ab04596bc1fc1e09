"""A rank's calls from their making until their results have landed."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._frames import Origin
from .._protocol import Call, Deadline, Timeout
from .timeline import Mark


class Operands(NamedTuple):
    """What a call sends."""

    # The bytes of each part.
    sizes: Sequence[int]
    # It writes all parts, in a row.
    write: Callable[[memoryview], None]
    # The tensors that it reads.
    tensors: Sequence[Any] = ()


# It puts what a call has received into the call's tensors.
Land = Callable[[memoryview], object]


class Pending:
    """A call that has been made, and its reply once that has come."""

    def __init__(
        self, call: Call, operands: Operands | None = None, land: Land | None = None
    ) -> None:
        self.call = call
        # These two are dropped once they have been used, and with them their tensors.
        self.operands = operands
        self.land = land
        # The timeout counts from the start or, for a call that has no deadline yet, from the wait.
        self.timeout: Timeout | None = None
        self.deadline: Deadline | None = None
        self.lane: Lane | None = None
        # On a lane, the ids of the storages that the call reads and writes.
        self.reads: frozenset[int] = frozenset()
        self.writes: frozenset[int] = frozenset()
        self.is_finished = False
        # The rank may return although such a call is unfinished.
        self.is_abandoned = False
        # The message of the timeout that has ended it, if one has.
        self.expiry = ""
        self.sender: int | None = None
        self.received_bytes = 0
        # On a GPU, where the stream was when the call was made, and where the call ends.
        self.ready: Mark | None = None
        self.end: Mark | None = None
        self.gpu = 0
        # Whether a `wait` blocks the host, and not only a stream.
        self.blocks_host = True
        # Whether it reads or writes the values of its tensors. In a dry run, most calls do not.
        self.needs_values = True
        # Where a stream was told to wait for it. From then on, its result may land.
        self.awaited_at: Origin | None = None


class Lane:
    """Batches of calls that run one after another, as those of a NCCL communicator do."""

    def __init__(self) -> None:
        self.running: list[Pending] = []
        self.held: collections.deque[list[Pending]] = collections.deque()
        # The calls that have been started and whose results have not landed, oldest first.
        self.unlanded: dict[Pending, None] = {}
        # The timer that ends when the kernels ahead of the first held batch have.
        self.gate: Pending | None = None

    @property
    def last(self) -> list[Pending]:
        return self.held[-1] if self.held else self.running

    def unfinished(self) -> list[Pending]:
        return [pending for pending in self.running if not pending.is_finished]
