from collections.abc import Callable
from typing import Any, TypeAlias, final

from ._host.plan import Output
from ._host.session import Session
from ._protocol import Call
from ._settings import Gpu, Settings

# The outputs of a run, with None for a twin, its seconds, each rank's `RankStats` as a tuple, and
# its restarts.
Totals: TypeAlias = tuple[list[Output | None], float, list[tuple[float, float, int, int]], int]

# The `trainyard` program. It takes its name and its arguments, and gives its exit status.
def run_command(arguments: list[str]) -> int: ...
def digest_memory(address: int, size: int) -> int: ...

# A GPU's usual name, the name of its network, and its figures as the fields of `Gpu`.
def find_gpu(name: str) -> tuple[str, str, dict[str, Any]]: ...

# It takes the arguments of `plan`, gives the answer as JSON, and refuses with `ValueError`.
def search_layouts(request: dict[str, Any]) -> str: ...

@final
class KernelTimes:
    # It raises `ValueError` for figures that no device has.
    def __new__(cls, gpu: Gpu) -> KernelTimes: ...
    # For so many bf16 operations of each kind, and so many bytes that are read and written.
    def seconds(self, matrix: float, attention: float, bytes: float) -> float: ...

@final
class CachingAllocator:
    def limit(self, allocated: int, reserved: int) -> None: ...
    def configure(self, is_expandable: bool, largest_split: int | None) -> None: ...
    # It gives None if the block would pass a limit. The last three go into the books.
    def take(
        self, requested: int, stream: int, kind: str, origin: Any, clock: float
    ) -> Block | None: ...
    # Gives the cache back to the driver, except that of the `kept` streams.
    def release(self, kept: list[int]) -> None: ...
    def statistics(self) -> dict[str, dict[str, int]]: ...
    def reset_peaks(self) -> None: ...
    def reset_totals(self) -> None: ...
    # The most that was ever allocated, and reserved.
    def peaks(self) -> tuple[int, int]: ...
    # The size, the kind and the origin of each block, now or at the peak of what was allocated.
    def holders(self, at_peak: bool) -> list[tuple[int, str, Any]]: ...
    # The clock, and what was allocated and reserved, at the allocations since it was last taken.
    def take_curve(self) -> list[tuple[float, int, int]]: ...

@final
class Block:
    stream: int
    def label(self, kind: str) -> None: ...
    # It no longer counts as allocated, though it cannot be used again until it is dropped.
    def retire(self) -> None: ...

@final
class Simulator:
    def __new__(cls, settings: Settings) -> Simulator: ...
    def run(self, session: object) -> Totals: ...
    def explore(self, session: Session, schedules: int, check: Callable[[Totals], None]) -> int: ...
    def check_determinism(self, session: Session) -> None: ...

class SimulatorError(Exception):
    args: tuple[Failure]

@final
class Failure:
    # The library's `ErrorKind`, and its own words.
    kind: str
    message: str
    # The exception of ours that has ended the run or the search, if one has.
    cause: BaseException | None
    # What the schedule of `explore` did, and how to repeat it.
    schedule: str | None
    # When the run stopped, and where each rank stood then.
    time: float
    ranks: list[RankStatus]
    # The calls of a collective's members, or the first calls in which two runs differ.
    disputed: list[tuple[int, Call | None]]
    # Where two runs differ otherwise, and what each has there.
    difference: tuple[str, str, str] | None
    # If the crash of the settings has never happened, the calls that its rank has made.
    calls_without_crash: int | None
    # The place in the settings of an outage that no traffic has met.
    unmet_outage: int | None

@final
class RankStatus:
    has_returned: bool
    # All its unfinished calls, oldest first.
    awaited: list[Call]
    collectives: int
    # The oldest message that it has not received: the sender's rank in their group, and the send.
    unreceived: tuple[int, Call] | None

@final
class Outcome:
    # The rank in the group from which a message has come.
    sender: int | None
    # The bytes of each part that has come, and the call that has sent it if that may not fit.
    sizes: list[int]
    sources: list[Call]

@final
class MemoryFile:
    descriptor: int
    def write(self, outcome: Outcome, offset: int) -> None: ...

@final
class Signal:
    def fire(self) -> None: ...
