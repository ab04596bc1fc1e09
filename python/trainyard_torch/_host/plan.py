"""What the attempts of a run are made from, and what their ranks give back."""

import functools
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .._errors import Error
from .._settings import Settings
from .checks import Tested
from .fork_server import ForkServer
from .gauges import Gauges
from .trial import Trial


@dataclass(frozen=True)
class Plan:
    """What all attempts of a run are made from."""

    settings: Settings
    # The ranks are dealt to these in turn.
    servers: Sequence[ForkServer]
    # The method of `Cluster` that makes the run.
    method: str
    trial: Trial
    # A folder for what the host needs meanwhile.
    scratch: str
    tested: Tested
    gauges: Gauges
    # What coverage.py has measured in the ranks is added to this.
    coverage: set[bytes]
    # Has the caller's thread call a function, and gives the result.
    on_callers_thread: Callable[[Callable[[], Any]], Any]


@dataclass(frozen=True)
class Output:
    """What a rank has returned, with the trial and the totals of its run."""

    rank: int
    pickled: bytes
    trial: Trial
    tested: Tested
    gauges: Gauges

    @functools.cached_property
    def value(self) -> Any:
        try:
            return pickle.loads(self.pickled)
        except Exception as error:
            raise Error(f"what rank {self.rank} returned cannot be unpickled: {error!r}") from error
