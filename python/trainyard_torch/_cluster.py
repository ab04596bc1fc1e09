"""`Cluster`: the settings of a simulated cluster, and the ways to run a program on it."""

import copy
import dataclasses
import functools
import inspect
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar

from . import _arguments as arguments
from . import _twins
from ._errors import Diverged, Error, InvalidInput
from ._native import Simulator
from ._protocol import Need
from ._rank import scheduler
from ._results import Explored, Run
from ._script import Script
from ._settings import Outage, Settings, Start

# This imports PyTorch, which takes seconds, so it is imported only when it is needed.
if TYPE_CHECKING:
    from ._host.session import Session

P = ParamSpec("P")
T = TypeVar("T")

# Every rank is a process. A mistyped size must not bring the machine down.
_RACKS = "gb200-nvl72"
_MOST_RANKS = 4096
# Most ranks of a dry run are only twins.
_MOST_DRY_RANKS = 131_072

# A search makes no more runs at once than fit in so many processes.
_MOST_PROCESSES = 128

# A run starts a process for each rank, so the library's hundreds of runs would take too long.
SHRINK_BUDGET = 30

# Each takes an import of PyTorch. With these, even two ranks meet new seeds in the second run.
_HASH_SEEDS = 4
_ORDER_OF_A_SET = (
    "the program depends on the order of a set, or on the hash of a string. It passes while all "
    "ranks share one hash seed, and on a cluster each has its own. Then\n{}\n"
    "Iterate over sorted(the_set). To run with such seeds, set fresh_interpreters=True."
)
_COULD_NOT_LOOK = (
    "check_determinism could not look for a dependence on the order of a set (the hash seed), as "
    "the function cannot be pickled or fails in a new interpreter: {}"
)


class Cluster:
    """`size` ranks in the deterministic simulator. Each is a process, and one runs at a time.

    Args:
        size: The number of ranks.
        seed: Decides timing, and the generators that the program does not seed itself.
        network: "ethernet-10g", "ideal", "dgx-a100", "dgx-h100", a file from
            `trainyard calibrate`, or a latency in seconds and a bandwidth in bytes a second.
            By default it is the GPU's if one is named or the run is dry, or else "ethernet-10g".
        stragglers: For some ranks, a factor on the times of their kernels and of `spend`.
        noise: Multiplies those times by log-normal factors with this sigma; 0.1 is about 10%.
        time_limit: The simulated seconds after which a run is a `TimeLimit`. Its restarts count.
        wall_limit: The real seconds for which a rank may run without waiting for another, or all
            ranks may only sleep. None is no limit.
        trace: A file for a timeline that Perfetto opens. A run that fails is traced too.
        ranks_per_node: Decides LOCAL_RANK and its like, and the size of the network's nodes. By
            default the ranks see one node, and the network keeps its own.
        max_restarts: How often all ranks start again after one has failed, as under torchrun.
        restart_delay: The simulated seconds from when a failure is noticed to the restart.
        failure_timeout: The simulated seconds after which a dead rank is noticed, and one that is
            cut off counts as dead. With None, deaths are noticed at once, and outages only delay.
        outages: Faults of the network. One that no traffic meets fails the run.
        crash: For `run`: a rank, and the number of the call before which it is killed once. With
            "after" as a third item, it is killed when it has just started that call.
        shrink_budget: The most runs in which `explore` shrinks a failing schedule, beside three
            that record and repeat it. With 0 it does not shrink.
        fake_cuda: Whether nodes have simulated GPUs. Without them, a tensor on the CPU may stand
            in for a GPU's under "nccl".
        gpus_per_node: By default, one for each rank of a node.
        gpu: "h100", which is the default, "a100", "a100-40gb", "h200", "b200" or "gb200".
        gpu_memory: In place of that GPU's own: bytes, or a size such as "24GiB" or "500MB".
        peak: In place of its own: bf16 operations a second, or a rate such as "989TFLOPS".
        memory_bandwidth: Likewise: bytes a second, or a rate such as "2.4TB/s".
        matrix_share: The share of the peak that matrix products reach.
        attention_share: The share of the peak that attention reaches.
        dry_run: Large tensors have no values, so that a job of any size runs. It changes no file.
        ranks_run: The most ranks of a dry run that run, while the others are their twins. By
            default all run up to 64, and a few of more.
        steps: Each rank returns None after so many steps of its optimizers.
        allow: The names of checks to turn off. A `CheckFailed` gives its name.
        real_files: Under these paths even a search changes files for real, and no crash tears one.
        local_disks: Each node has a folder of its own at these paths, which no other node sees.
        fresh_interpreters: Each rank comes from a new interpreter with a hash seed of its own,
            and is no fork of the caller. That is slower.

    Raises:
        InvalidInput: If a setting makes no sense.
    """

    def __init__(
        self,
        size: int,
        *,
        seed: int = 0,
        network: str | os.PathLike[str] | tuple[float, float] | None = None,
        stragglers: Mapping[int, float] | None = None,
        noise: float | None = None,
        time_limit: float | None = None,
        wall_limit: float | None = 60.0,
        trace: str | os.PathLike[str] | None = None,
        ranks_per_node: int | None = None,
        max_restarts: int = 0,
        restart_delay: float = 0.0,
        failure_timeout: float | None = None,
        outages: Iterable[Outage] = (),
        crash: tuple[int, int] | tuple[int, int, Literal["after"]] | None = None,
        shrink_budget: int = SHRINK_BUDGET,
        fake_cuda: bool = True,
        gpus_per_node: int | None = None,
        gpu: str | None = None,
        gpu_memory: int | str | None = None,
        peak: float | str | None = None,
        memory_bandwidth: float | str | None = None,
        matrix_share: float | None = None,
        attention_share: float | None = None,
        dry_run: bool = False,
        ranks_run: int | None = None,
        steps: int | None = None,
        allow: Iterable[str] = (),
        real_files: Iterable[str | os.PathLike[str]] = (),
        local_disks: Iterable[str | os.PathLike[str]] = (),
        fresh_interpreters: bool = False,
    ) -> None:
        size = arguments.whole(
            "the number of ranks", size, 1, _MOST_DRY_RANKS if dry_run else _MOST_RANKS
        )
        seed = arguments.whole("seed", seed, 0, 2**64 - 1)
        has_nodes = ranks_per_node is not None
        ranks_per_node = size if ranks_per_node is None else ranks_per_node
        if size % arguments.whole("ranks_per_node", ranks_per_node, 1, size):
            raise InvalidInput(f"{size} ranks do not fill nodes of {ranks_per_node}")
        wall_limit = math.inf if wall_limit is None else wall_limit
        if not (isinstance(wall_limit, int | float) and wall_limit > 0):
            raise InvalidInput(f"wall_limit is {wall_limit!r}; it must be seconds above 0, or None")
        figures: dict[str, Any] = dict(peak=peak, memory_bandwidth=memory_bandwidth)
        figures.update(matrix_share=matrix_share, attention_share=attention_share)
        of_gpus = dict(gpus_per_node=gpus_per_node, gpu=gpu, gpu_memory=gpu_memory, **figures)
        for name, value in (of_gpus | {"dry_run": dry_run or None}).items():
            if value is not None and not fake_cuda:
                raise InvalidInput(f"{name} needs fake_cuda, which is turned off")
        if ranks_run is not None:
            ranks_run = arguments.whole("ranks_run", ranks_run, 1, _MOST_RANKS)
            if not dry_run:
                raise InvalidInput("ranks_run needs dry_run, as only that has twins")
        gpus_per_node = ranks_per_node if gpus_per_node is None else gpus_per_node
        arguments.whole("gpus_per_node", gpus_per_node, 1, max(size, _MOST_RANKS))
        device, its_network = arguments.gpu(gpu, gpu_memory, **figures)
        its_network = its_network if dry_run or gpu is not None else "ethernet-10g"
        real = arguments.paths("real_files", real_files)
        chosen = its_network if network is None else network
        self._settings = Settings(
            size=size,
            seed=seed,
            network=chosen,
            # NVLink joins the hosts of a rack, so its size is not that of a host.
            ranks_per_network_node=ranks_per_node if has_nodes and chosen != _RACKS else None,
            noise=noise,
            stragglers=arguments.stragglers(stragglers, size),
            outages=arguments.outages(outages, size),
            time_limit=time_limit,
            trace=trace,
            crash=None if crash is None else arguments.crash(crash, size),
            max_restarts=arguments.whole("max_restarts", max_restarts, 0, 2**31),
            restart_delay=restart_delay,
            failure_timeout=failure_timeout,
            shrink_budget=arguments.whole("shrink_budget", shrink_budget, 0, 2**63),
            # Runs that change real files could meet in them.
            parallel_runs=1 if real else _parallel_runs(size),
            running=None,
            ranks_run=ranks_run,
            dry_run=bool(dry_run),
            steps=None if steps is None else arguments.whole("steps", steps, 1, 2**63),
            is_private=bool(dry_run),
            ranks_per_node=ranks_per_node,
            wall_limit=wall_limit,
            fake_cuda=fake_cuda,
            gpus_per_node=int(gpus_per_node) if fake_cuda else 0,
            gpu=device,
            # That check compares values.
            allow=arguments.allowed(allow) | ({"replicas"} if dry_run else set()),
            fresh_interpreters=fresh_interpreters,
            real_files=real,
            local_disks=arguments.local_disks(local_disks),
        )
        self._settings = _with_twins(self._settings, ())
        self._simulator = _simulator(self._settings)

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
        from ._host.session import Session

        return self._with_enough_ranks("run", function, args, kwargs, Session.run)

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
            Error: The failure of the first schedule that has one, with the few delays that it
                needs, and the seed that repeats it.
        """
        __tracebackhide__ = True
        schedules = arguments.whole("the number of schedules", schedules, 1, 2**63)
        if not (check is None or callable(check)):
            raise InvalidInput(f"check is {check!r}; give `function` arguments through a lambda")

        def search(session: "Session", simulator: Simulator) -> int:
            __tracebackhide__ = True
            return session.explore(simulator, schedules, check)

        return Explored(self._with_enough_ranks("explore", function, (), {}, search))

    def check_determinism(
        self, function: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Runs `function` twice, and compares all that the ranks send and return.

        As on a cluster, generators that the program does not seed start differently each time.
        Two more runs give ranks hash seeds of their own, and so other orders of sets. They need
        new interpreters, and are left out with a warning if `function` cannot run in those.

        Raises:
            Diverged: For the first difference.
        """
        __tracebackhide__ = True
        self._check_determinism(function, args, kwargs)

    def crash_everywhere(
        self, function: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> Explored:
        """Restarts the job from each state in which a crash can leave its files.

        If it handles SIGTERM, it is also preempted and restarted. Each restart must run, must keep
        at least the steps of an earlier one, and must end with the parameters and the outputs of
        the run without a crash. The runs change none of your files.

        Raises:
            Error: The failure of a restart. If that has other results, it is `Diverged`.
        """
        __tracebackhide__ = True
        return Explored(self._crash_everywhere(function, args, kwargs)[0])

    def _check_determinism(
        self, function: Callable[..., object], args: Any, kwargs: Any
    ) -> Run[Any]:
        __tracebackhide__ = True

        def compare(**how: Any) -> Run[Any]:
            __tracebackhide__ = True
            with self._session("check_determinism", function, args, kwargs, **how) as session:
                return session.check_determinism(self._simulator)

        if self._settings.fresh_interpreters:
            return compare(hash_seeds=max(self.size, _HASH_SEEDS))
        run = compare()
        try:
            compare(hash_seeds=_HASH_SEEDS, repeats=True)
        except Error as with_own_seeds:
            # A new interpreter also lacks whatever the caller has set up.
            try:
                compare(hash_seeds=1, repeats=True)
            except Error as error:
                warnings.warn(_COULD_NOT_LOOK.format(error), stacklevel=3)
            else:
                raise Diverged(_ORDER_OF_A_SET.format(with_own_seeds)) from None
        return run

    def _crash_everywhere(
        self, function: Callable[..., object], args: Any, kwargs: Any
    ) -> tuple[int, Run[Any]]:
        __tracebackhide__ = True
        with self._session("crash_everywhere", function, args, kwargs) as session:
            return session.crash_everywhere(
                isinstance(function, Script) and bool(function.resume_args)
            )

    def _with_enough_ranks(
        self,
        method: str,
        function: Callable[..., object],
        args: Any,
        kwargs: Any,
        simulate: "Callable[[Session, Simulator], T]",
    ) -> T:
        """Only the program can show which twins have to run after all."""
        __tracebackhide__ = True
        cluster = copy.copy(self)
        while True:
            try:
                with cluster._session(method, function, args, kwargs) as session:
                    return simulate(session, cluster._simulator)
            except _twins.MoreRanks as more:
                settings = _with_twins(cluster._settings, (*cluster._settings.needs, *more.args))
            cluster._settings = settings
            cluster._simulator = _simulator(settings)
            again = f"so the job starts again, and {len(settings.present)} ranks run"
            print(f"A rank needs one that is only a twin, {again}.", file=sys.stderr, flush=True)

    def _session(
        self, method: str, function: Callable[..., object], args: Any, kwargs: Any, **how: Any
    ) -> "Session":
        from ._host.session import Session

        if self._settings.crash and method != "run":
            raise InvalidInput(f"the setting crash is for run, and cannot be used with {method}")
        if self._settings.dry_run and method in ("check_determinism", "crash_everywhere"):
            raise InvalidInput(f"{method} compares values, and so cannot be used with dry_run")
        if self._settings.steps and method == "crash_everywhere":
            raise InvalidInput(
                "crash_everywhere cannot be used with steps, which a restart would count anew"
            )
        if scheduler.active:
            raise InvalidInput("a rank cannot run a cluster of its own")
        if not callable(function):
            raise InvalidInput(f"a cluster runs a function, and was given {function!r}")
        if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
            raise InvalidInput(f"calling {function!r} does not run it; give a plain function")
        how.setdefault("hash_seeds", self.size if self._settings.fresh_interpreters else 0)
        settings = self._settings
        if isinstance(function, Script):
            start = Start(function.command[0], function.is_module)
            settings = dataclasses.replace(settings, is_script=True, start=start)
        return Session(settings, functools.partial(function, *args, **kwargs), method, **how)


def _with_twins(settings: Settings, needs: tuple[Need, ...]) -> Settings:
    if not settings.dry_run:
        return settings
    running = _twins.choose(settings, needs)
    if running is None:
        raise InvalidInput(
            "the first and the last rank have to run, and so do stragglers and a rank that is to "
            "crash. Raise ranks_run to let them."
        )
    has_twins = len(running) < settings.size
    return dataclasses.replace(settings, running=running if has_twins else None, needs=needs)


def _simulator(settings: Settings) -> Simulator:
    try:
        return Simulator(settings)
    except (TypeError, ValueError) as error:
        cause = f": {error.__cause__}" if error.__cause__ else ""
        raise InvalidInput(f"{error}{cause}") from None


def _parallel_runs(size: int) -> int:
    return max(1, min(len(os.sched_getaffinity(0)), _MOST_PROCESSES // size))
