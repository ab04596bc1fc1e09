"""`trainyard-run`: runs a script on the simulator, as torchrun or `python` would on a cluster."""

import argparse
import collections
import dataclasses
import functools
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from . import _checks
from ._cluster import Cluster
from ._errors import Error, InvalidInput, RankFailed
from ._flags import VARIABLES, Parser
from ._launch import Spawn, Torchrun
from ._results import Run
from ._settings import Settings
from ._words import count, time

# The GPUs of a node whose number of ranks is not given. Fewer would test nothing distributed.
_DEFAULT_GPUS = 2

# The flags that are keywords of `Cluster` under the same name.
_KEYWORDS = """seed network noise time_limit wall_limit trace max_restarts restart_delay
    failure_timeout shrink_budget fake_cuda gpus_per_node gpu gpu_memory allow
    fresh_interpreters""".split()


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser()
    options = parser.parse(sys.argv[1:] if arguments is None else arguments)
    try:
        summaries = _run(options)
    except InvalidInput as error:
        parser.error(str(error))
    except Error as error:
        print(f"trainyard-run: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Otherwise Python would complain again when it flushes at its exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    for summary in summaries:
        print(f"trainyard-run: {summary}", file=sys.stderr)
    return 0


def _run(options: argparse.Namespace) -> list[str]:
    """Gives a summary for each start of ranks."""
    # This imports PyTorch, which `--help` need not wait for.
    from ._rank import script

    is_counted = isinstance(options.nproc_per_node, int) or options.nproc_per_node == "cpu"
    if options.fake_cuda and options.gpus_per_node is None and not is_counted:
        options.gpus_per_node = _DEFAULT_GPUS
    ranks_per_node = _ranks_per_node(options)
    program = functools.partial(script.run_as_main, options.command, options.module)
    if (options.nnodes or 1) * ranks_per_node == 1:
        return _LoneProcess(options).run(program)
    return [_simulate(_cluster(options, options.nnodes, ranks_per_node), program, options.explore)]


def _ranks_per_node(options: argparse.Namespace) -> int:
    match options.nproc_per_node:
        case "gpu" | "auto" if options.fake_cuda:
            return options.gpus_per_node
        case "gpu":
            raise InvalidInput("--nproc-per-node gpu cannot be used with --no-fake-cuda")
        case "cpu" | "auto":
            return len(os.sched_getaffinity(0))
        case number:
            return number or 1


def _cluster(
    options: argparse.Namespace, nodes: int | None, ranks_per_node: int, **changes: Any
) -> Cluster:
    """Without a number of nodes there is one, and the network keeps its own."""
    keywords = {name: getattr(options, name) for name in _KEYWORDS}
    keywords.update(stragglers=dict(options.straggler), outages=options.outage)
    cluster = Cluster(
        (nodes or 1) * ranks_per_node,
        ranks_per_node=ranks_per_node if nodes else None,
        **keywords | changes,
    )
    given = {name: getattr(options, name) for name in VARIABLES.values()}
    _change(
        cluster,
        is_script=True,
        variables={name: value for name, value in given.items() if value is not None},
        shown_local_ranks=options.local_ranks_filter,
        shutdown_timeout=options.shutdown_timeout,
    )
    return cluster


def _change(cluster: Cluster, **settings: Any) -> None:
    """For the settings that only scripts have."""
    cluster._settings = dataclasses.replace(cluster._settings, **settings)


def _simulate(cluster: Cluster, program: Callable[[], None], schedules: int | None) -> str:
    ranks = count(cluster.size, "rank")
    if schedules is None:
        run = cluster.run(program)
        verdict = f"{ranks} finished after {time(run.elapsed)} of simulated time"
    else:
        runs = collections.deque[Run[None]](maxlen=1)
        explored = cluster.explore(schedules, program, runs.append)
        run = runs.pop()
        verdict = f"{ranks} passed {count(explored.runs, 'schedule')}"
    return verdict + _what_was_tested(run, cluster._settings)


def _what_was_tested(run: Run[None], settings: Settings) -> str:
    nodes = count(settings.size // settings.ranks_per_node, "node")
    calls = [count(run.collectives, "collective"), count(run.messages, "message")]
    unchecked = [name for name in _checks.NAMES if name not in run.checked]
    rows = {
        "cluster": [f"{count(settings.size, 'rank')} on {nodes}", *run.backends],
        "tested": [count(run.steps, "step"), *calls],
        "checks passed": run.checked,
        "nothing to check": [name for name in unchecked if name not in settings.allow],
        "turned off": [name for name in unchecked if name in settings.allow],
    }
    return "".join(f"\n  {label:16}  {', '.join(items)}" for label, items in rows.items() if items)


class _Ended(Exception):
    """Carries the failure of a script's ranks past the script, and past its restarts."""


class _LoneProcess:
    """A script that runs as a cluster of one. Any ranks that it starts are another cluster."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._summaries: list[str] = []
        self._has_launched = False
        self._last_failure: RankFailed | None = None
        self._trace: bytes | None = None

    def run(self, program: Callable[[], None]) -> list[str]:
        options = self._options
        # The flags may name ranks that do not exist yet.
        own_slowdown = {rank: factor for rank, factor in options.straggler if rank == 0}
        cluster = _cluster(options, options.nnodes, 1, stragglers=own_slowdown, outages=[])
        _change(cluster, launch=self._launch, shown_local_ranks=None)
        try:
            summary = _simulate(cluster, program, None)
        except _Ended as ended:
            raise ended.args[0] from None
        except RankFailed as error:
            if self._last_failure and str(self._last_failure) in error.traceback:
                raise self._last_failure from None
            if self._has_launched:
                error._surround(after="Rank 0 here is the script itself, which starts the ranks.")
            elif options.nproc_per_node is None:
                error._surround(
                    after="The script ran as one rank, as --nproc-per-node was not given."
                )
            raise
        finally:
            # The script's own trace has been written over that of its ranks.
            if self._trace is not None:
                Path(options.trace).write_bytes(self._trace)
        if self._has_launched:
            return self._summaries
        # It is the only rank after all, so all flags must make sense for it.
        cluster = _cluster(options, options.nnodes, 1)
        if options.explore is not None or options.outage:
            summary = _simulate(cluster, program, options.explore)
        return [summary]

    def _launch(self, request: Spawn | Torchrun, descriptors: list[int]) -> RankFailed | None:
        self._has_launched = True
        options = self._options
        try:
            self._summaries.append(_simulate(*self._prepare(request, descriptors), options.explore))
            return None
        except Error as error:
            if options.fake_cuda and request.ranks_per_node > (options.gpus_per_node or 1):
                error._surround(
                    after=f"The script has started {request.ranks_per_node} ranks on a node with "
                    f"{count(options.gpus_per_node or 1, 'GPU')}; --gpus-per-node gives it more."
                )
            is_awaited = isinstance(request, Spawn) and request.is_joined
            if not (isinstance(error, RankFailed) and is_awaited and options.explore is None):
                raise _Ended(error) from None
            # As `spawn` raises it, the script may clean up or try again.
            self._last_failure = error
            self._summaries.append(f"the script went on after this failure: {error}")
            return error
        finally:
            if options.trace and os.path.isfile(options.trace):
                self._trace = Path(options.trace).read_bytes()

    def _prepare(
        self, request: Spawn | Torchrun, descriptors: list[int]
    ) -> tuple[Cluster, Callable[[], None]]:
        from ._rank import script

        options = self._options
        gpus = (options.gpus_per_node or 1) if options.fake_cuda else None
        variables = {}
        # Only a search needs a new folder for each run.
        if options.explore is None and "TRAINYARD_DIR" in request.environment:
            variables["TRAINYARD_DIR"] = request.environment["TRAINYARD_DIR"]
        if isinstance(request, Spawn):
            # `spawn` restarts nothing. With --max-restarts, the whole script starts again.
            cluster = _cluster(
                options, options.nnodes, request.ranks_per_node, gpus_per_node=gpus, max_restarts=0
            )
            # `--master-port` and its like stand for variables of the shell.
            request = request._replace(
                environment=cluster._settings.variables | request.environment
            )
            _change(cluster, variables=cluster._settings.variables | variables)
            for descriptor in descriptors:
                os.set_inheritable(descriptor, options.fresh_interpreters)
            return cluster, functools.partial(script.run_spawned, request, descriptors)
        cluster = _cluster(
            options,
            request.nodes if request.nodes > 1 else options.nnodes,
            request.ranks_per_node,
            gpus_per_node=gpus,
            max_restarts=request.max_restarts or options.max_restarts,
        )
        _change(
            cluster,
            variables=request.variables | cluster._settings.variables | variables,
            shown_local_ranks=options.local_ranks_filter or request.shown_local_ranks,
        )
        own = list(cluster._settings.environment(0, 0))
        return cluster, functools.partial(script.run_launched, request, own)
