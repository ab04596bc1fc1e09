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


@dataclass(frozen=True)
class Explored:
    """A search that has found no fault."""

    runs: int
    """The number of schedules or of crashes that were tried."""
