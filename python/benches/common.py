"""What the benchmarks share: clocks, and bounds that decide the exit status."""

import resource
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple


class Seconds(NamedTuple):
    # That of this process and of all its descendants that have ended.
    processor: float
    wall: float


def processor_time() -> float:
    usages = map(resource.getrusage, [resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN])
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def medians(*runs: Callable[[], object], repeats: int = 3) -> list[Seconds]:
    """The runs take turns, so that a change in the machine's load meets all of them."""
    samples: list[list[Seconds]] = [[] for _ in runs]
    for _ in range(repeats):
        for run, found in zip(runs, samples, strict=True):
            processor, wall = processor_time(), time.perf_counter()
            run()
            found.append(Seconds(processor_time() - processor, time.perf_counter() - wall))
    return [Seconds(*map(statistics.median, zip(*found, strict=True))) for found in samples]


class Bounds:
    """Prints figures beside their bounds, and remembers a miss."""

    def __init__(self) -> None:
        self.exit_status = 0

    def at_most(self, what: str, figure: float, bound: float) -> None:
        self._note(f"{what}: {figure:.3g} (at most {bound})", figure <= bound)

    def at_least(self, what: str, figure: float, bound: float) -> None:
        self._note(f"{what}: {figure:.3g} (at least {bound})", figure >= bound)

    def _note(self, line: str, is_met: bool) -> None:
        self.exit_status |= not is_met
        print(f"{'ok' if is_met else 'MISS':4} {line}")
