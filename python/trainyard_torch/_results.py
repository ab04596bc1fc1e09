"""What runs and searches give back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from ._measures import MemoryUse, StepTime

T = TypeVar("T")


@dataclass(frozen=True)
class RankStats:
    """One rank's totals. Times are simulated seconds."""

    computing: float
    waiting: float
    bytes_sent: int
    bytes_received: int


class Details(NamedTuple):
    """What only the answer of `trainyard-run` shows."""

    running: Sequence[int] = ()
    # How many different sequences of calls those ranks have made, in a dry run.
    kinds_of_rank: int = 0
    busiest_rank: int = 0
    step: StepTime | None = None
    fullest_rank: int = 0
    memory: MemoryUse | None = None
    assumptions: Sequence[str] = ()


@dataclass(frozen=True)
class Run(Generic[T]):
    """A run in which every rank has returned."""

    outputs: list[T]
    """What the ranks returned, in rank order."""
    elapsed: float
    """Simulated seconds, over all attempts."""
    ranks: list[RankStats]
    """The totals over all attempts, in rank order."""
    restarts: int = 0
    """How often the job was started again."""
    steps: int = 0
    """The optimizer steps of the rank that has made the most. Several optimizers share a step."""
    collectives: int = 0
    """Each counts once, however many ranks it has."""
    messages: int = 0
    backends: tuple[str, ...] = ()
    """Those on which calls were made."""
    checked: tuple[str, ...] = ()
    """The checks that were on, and had something to check."""
    ranks_run: int = 0
    """In a large dry run, the others are their twins, and have their outputs and their totals."""
    step_seconds: float | None = None
    """The slowest rank's median step. The first counts only if it is the only one."""
    seconds_by_kind: Mapping[str, float] = field(default_factory=dict)
    """What the busiest GPU does in that step."""
    peak_share: float | None = None
    """The share of the GPUs' peak rate in that step, unless a large operator has no rule."""
    peak_allocated_bytes: int = 0
    """The most that tensors have taken on any GPU."""
    peak_reserved_bytes: int = 0
    """The most that PyTorch's allocator has taken on any GPU, with its cache."""
    memory_by_kind: Mapping[str, int] = field(default_factory=dict)
    """The bytes on that GPU when its tensors took most, with those that PyTorch does not count."""
    memory_by_line: Mapping[str, int] = field(default_factory=dict)
    """The lines that have made most of those tensors."""
    unknown_reads: Mapping[str, str] = field(default_factory=dict)
    """The lines of a dry run that have read an unknown value, each with what it was given."""
    ops_without_rule: tuple[str, ...] = ()
    """The operators that are timed by their bytes alone, for want of a rule."""
    _details: Details = field(default=Details(), repr=False, compare=False)


@dataclass(frozen=True)
class Explored:
    """A search that has found no fault."""

    runs: int
    """The number of schedules or of crashes that were tried."""
