"""What runs and searches give back."""

from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class RankStats:
    """One rank's totals. Times are simulated seconds."""

    computing: float
    waiting: float
    bytes_sent: int
    bytes_received: int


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


@dataclass(frozen=True)
class Explored:
    """A search that has found no fault."""

    runs: int
    """The number of schedules or of crashes that were tried."""
