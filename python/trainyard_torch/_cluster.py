"""`Cluster`: the settings of a simulated cluster, and the ways to run a program on it."""

import functools
import inspect
import math
import numbers
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from ._errors import InvalidInput
from ._native import Simulator
from ._rank import scheduler
from ._results import Explored, Run
from ._settings import Settings

# These import PyTorch, which takes seconds, so the methods import them when they are needed.
if TYPE_CHECKING:
    from ._host.session import Session

P = ParamSpec("P")
T = TypeVar("T")

# Every rank is a process. A mistyped size must not bring the machine down.
_MOST_RANKS = 4096


class Cluster:
    """`size` ranks in the deterministic simulator. Each is a process, and one runs at a time.

    Args:
        size: The number of ranks.
        seed: Decides timing, and the generators that the program does not seed itself.
        network: "ethernet-10g", "ideal", "dgx-a100", "dgx-h100", a file from
            `trainyard calibrate`, or a latency in seconds and a bandwidth in bytes a second.
        stragglers: For some ranks, a factor on the times that they `spend`.
        noise: Multiplies each `spend` by a log-normal factor with this sigma; 0.1 is about 10%.
        time_limit: The simulated seconds after which a run is a `TimeLimit`.
        wall_limit: The real seconds for which a rank may run without waiting for another, or all
            ranks may only sleep. None is no limit.
        trace: A file for a timeline that Perfetto opens. A run that fails is traced too.
        ranks_per_node: Decides LOCAL_RANK and its like. By default there is one node.
        max_restarts: How often all ranks start again after one has failed, as under torchrun.
        crash: For `run`: a rank, and the number of the call before which it is killed once.
        fake_cuda: Every CUDA device means the processor.
        fresh_interpreters: Each rank is a new interpreter with a hash seed of its own, and not a
            fork. That is slower, and finds dependence on the order of a set.

    Raises:
        InvalidInput: If a setting makes no sense.
    """

    def __init__(
        self,
        size: int,
        *,
        seed: int = 0,
        network: str | os.PathLike[str] | tuple[float, float] = "ethernet-10g",
        stragglers: Mapping[int, float] | None = None,
        noise: float | None = None,
        time_limit: float | None = None,
        wall_limit: float | None = 60.0,
        trace: str | os.PathLike[str] | None = None,
        ranks_per_node: int | None = None,
        max_restarts: int = 0,
        crash: tuple[int, int] | None = None,
        fake_cuda: bool = False,
        fresh_interpreters: bool = False,
    ) -> None:
        size = _whole("the number of ranks", size, 1, _MOST_RANKS)
        seed = _whole("seed", seed, 0, 2**64 - 1)
        ranks_per_node = size if ranks_per_node is None else ranks_per_node
        if size % _whole("ranks_per_node", ranks_per_node, 1, size):
            raise InvalidInput(f"{size} ranks do not fill nodes of {ranks_per_node}")
        wall_limit = math.inf if wall_limit is None else wall_limit
        if not (isinstance(wall_limit, int | float) and wall_limit > 0):
            raise InvalidInput(f"wall_limit is {wall_limit!r}; it must be seconds above 0, or None")
        if not isinstance(stragglers, Mapping | None):
            raise InvalidInput(
                f"stragglers is {stragglers!r}; it must be a dict such as {{3: 2.0}}"
            )
        slow = [
            (_whole("a straggler's rank", rank, 0, size - 1), factor)
            for rank, factor in (stragglers or {}).items()
        ]
        if crash is not None:
            if not (isinstance(crash, tuple | list) and len(crash) == 2):
                raise InvalidInput(f"crash is {crash!r}; it must be a rank and a call's number")
            rank = _whole("the rank of the crash", crash[0], 0, size - 1)
            crash = rank, _whole("the call of the crash", crash[1], 0, 2**63)
        self._crash = crash
        self._settings = Settings(
            size,
            seed,
            ranks_per_node,
            wall_limit,
            _whole("max_restarts", max_restarts, 0, 2**31),
            fake_cuda,
            fresh_interpreters,
        )
        try:
            self._simulator = Simulator(size, seed, network, noise, slow, time_limit, trace)
        except (TypeError, ValueError) as error:
            notes = getattr(error, "__notes__", [])
            raise InvalidInput(" ".join([str(error), *notes])) from None

    @property
    def size(self) -> int:
        return self._settings.size

    def __repr__(self) -> str:
        return f"<trainyard_torch.Cluster of {self.size} ranks>"

    def run(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Run[T]:
        """Calls `function(*args, **kwargs)` on every rank, and gives what they return.

        Raises:
            Error: The first thing that went wrong.
        """
        __tracebackhide__ = True
        from . import _searches
        from ._host.job import Plan

        with self._session(function, args, kwargs) as session:
            if self._crash:
                return _searches.run_with_crash(session, self._simulator, self._crash)
            return session.run(self._simulator, Plan())

    def explore(
        self,
        schedules: int,
        function: Callable[[], T],
        check: Callable[[Run[T]], object] | None = None,
    ) -> Explored:
        """Runs `function` under so many hostile schedules, with late messages and slow ranks.

        `check` gets each run, and may assert. With TRAINYARD_SEED in the environment, only that
        schedule is run.

        Raises:
            Error: The failure of the first schedule that has one, with the seed that repeats it.
        """
        __tracebackhide__ = True
        schedules = _whole("the number of schedules", schedules, 1, 2**63)
        if not (check is None or callable(check)):
            raise InvalidInput(f"check is {check!r}; give `function` arguments through a lambda")
        self._refuse_crash("explore")
        with self._session(function, (), {}) as session:
            return Explored(session.explore(self._simulator, schedules, check))

    def check_determinism(
        self, function: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Runs `function` twice, and compares all that the ranks send and return.

        As on a cluster, generators that the program does not seed start differently each time.

        Raises:
            Diverged: For the first difference.
        """
        __tracebackhide__ = True
        from . import _searches

        self._refuse_crash("check_determinism")
        with self._session(function, args, kwargs) as session:
            _searches.check_determinism(session, self._simulator)

    def crash_everywhere(
        self, function: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> Explored:
        """Kills each rank before each of its calls and before its return, one crash a run.

        All ranks then start again, as under torchrun, with the files in TRAINYARD_DIR. They must
        return what they do without a crash.

        Raises:
            Diverged: For the first crash that changes an output.
        """
        __tracebackhide__ = True
        from . import _searches

        self._refuse_crash("crash_everywhere")
        with self._session(function, args, kwargs) as session:
            return Explored(_searches.crash_everywhere(session, self._simulator))

    def _refuse_crash(self, search: str) -> None:
        if self._crash:
            raise InvalidInput(f"the setting crash is for run, and cannot be used with {search}")

    def _session(self, function: Callable[..., object], args: Any, kwargs: Any) -> "Session":
        from ._host.session import Session

        if scheduler.active:
            raise InvalidInput("a rank cannot run a cluster of its own")
        if not callable(function):
            raise InvalidInput(f"a cluster runs a function, and was given {function!r}")
        if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
            raise InvalidInput(f"calling {function!r} does not run it; give a plain function")
        return Session(self._settings, functools.partial(function, *args, **kwargs))


def _whole(what: str, value: Any, least: int, most: int) -> int:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_whole or not least <= value <= most:
        bounds = f"from {least} to {most}" if most < 2**31 else f"of {least} or more"
        raise InvalidInput(f"{what} is {value!r}; it must be a whole number {bounds}")
    return int(value)
