import os
from collections.abc import Sequence
from typing import Protocol, TypeAlias, final

from ._protocol import Turn

# The seconds of a run, and each rank's seconds computing and waiting, and bytes sent and received.
Totals: TypeAlias = tuple[float, list[tuple[float, float, int, int]]]

Finished: TypeAlias = tuple[int, int | None, Received]

class _Host(Protocol):
    def start(self, rank: int) -> MemoryFile: ...
    def resume(self, rank: int, now: float, replies: list[Finished]) -> Turn | None: ...
    def check(self, totals: Totals) -> None: ...

class SimulatorError(Exception):
    args: tuple[str, str, str | None]

@final
class Received:
    @property
    def sizes(self) -> list[int]: ...

@final
class MemoryFile:
    def __new__(cls) -> MemoryFile: ...
    @property
    def descriptor(self) -> int: ...
    def write(self, received: Received, offset: int) -> None: ...

@final
class Signal:
    def fire(self) -> None: ...

@final
class Simulator:
    def __new__(
        cls,
        size: int,
        seed: int,
        network: str | os.PathLike[str] | tuple[float, float],
        noise: float | None,
        stragglers: Sequence[tuple[int, float]],
        time_limit: float | None,
        trace: str | os.PathLike[str] | None,
    ) -> Simulator: ...
    def run(self, host: _Host) -> Totals: ...
    def explore(self, host: _Host, schedules: int) -> int: ...
