"""`trainyard-run`: runs a script on the simulator, as torchrun or `python` would on a cluster."""

import argparse
import collections
import dataclasses
import functools
import os
import re
import shlex
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _checks, _collector
from ._answer import text
from ._answer.files import Files
from ._cluster import Cluster
from ._errors import Error, InvalidInput, RankFailed
from ._flags import VARIABLES, Parser
from ._launch import Ended, Spawn, Torchrun
from ._results import Run
from ._script import Script
from ._settings import Settings, Start
from ._words import count, time

if TYPE_CHECKING:
    from ._host.trial import Trial

# The GPUs of a node whose number of ranks is not given. Fewer would test nothing distributed.
_DEFAULT_GPUS = 2

# The flags that are keywords of `Cluster` under the same name.
_KEYWORDS = """seed network noise time_limit wall_limit trace max_restarts restart_delay
    failure_timeout shrink_budget fake_cuda gpus_per_node gpu gpu_memory allow real_files
    local_disks fresh_interpreters peak memory_bandwidth matrix_share attention_share dry_run
    ranks_run steps""".split()


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser()
    owns_process = arguments is None
    arguments = sys.argv[1:] if arguments is None else arguments
    options = parser.parse(arguments)
    try:
        if owns_process:
            with _collector.freezing():
                from ._host import session  # noqa: F401
        summaries = _run_and_write(options)
    except InvalidInput as error:
        parser.error(str(error))
    except Error as error:
        print(f"trainyard-run: {error}", file=sys.stderr)
        if _is_search(options):
            print(f"To repeat this:\n{_command(error, arguments)}", file=sys.stderr)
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


def _run_and_write(options: argparse.Namespace) -> Sequence[object]:
    """Of a script that starts ranks several times, the files have the last start."""
    files = Files(shlex.join(options.command), options.json, options.report)
    try:
        summaries = _run(options)
    except Error as error:
        files.write_failure(error)
        raise
    for summary in [each for each in summaries if isinstance(each, _Pass)][-1:]:
        files.write_pass(*summary)
    return summaries


def _is_search(options: argparse.Namespace) -> bool:
    return _searches_ranks(options) or options.crash_everywhere


def _searches_ranks(options: argparse.Namespace) -> bool:
    """These searches repeat only the ranks that a script starts. A crash restarts the script."""
    return options.explore is not None or options.check_determinism


def _command(error: Error, arguments: Sequence[str]) -> str:
    variables = re.findall(r"(?m)^TRAINYARD_(?:SEED|CRASH)=[\w,]+$", str(error))[-1:]
    return " ".join([*variables, "trainyard-run", shlex.join(arguments)])


def _run(options: argparse.Namespace) -> Sequence[object]:
    """Gives a summary for each start of ranks."""
    is_counted = isinstance(options.nproc_per_node, int) or options.nproc_per_node == "cpu"
    if options.fake_cuda and options.gpus_per_node is None and not is_counted:
        options.gpus_per_node = _DEFAULT_GPUS
    ranks_per_node = _ranks_per_node(options)
    program = Script(tuple(options.command), options.module, tuple(options.resume_args))
    if (options.nnodes or 1) * ranks_per_node == 1:
        return _LoneProcess(options).run(program)
    return [_simulate(_cluster(options, options.nnodes, ranks_per_node), program, options)]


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


def _simulate(
    cluster: Cluster, program: Callable[[], None], search: argparse.Namespace | None
) -> "_Pass":
    """`search` has the flags that choose one."""
    ranks = count(cluster.size, "rank")
    if search and search.explore is not None:
        runs = collections.deque[Run[None]](maxlen=1)
        explored = cluster.explore(search.explore, program, runs.append)
        # A hostile schedule's times say nothing of the job's.
        run = dataclasses.replace(
            runs.pop(), step_seconds=None, seconds_by_kind={}, peak_share=None
        )
        verdict = f"{ranks} passed {count(explored.runs, 'schedule')}"
    elif search and search.check_determinism:
        run = cluster._check_determinism(program, (), {})
        verdict = f"{ranks} gave the same results in each run"
    elif search and search.crash_everywhere:
        crashes, run = cluster._crash_everywhere(program, (), {})
        verdict = f"the job passed {count(crashes, 'restart')} from the states of its files"
    else:
        run = cluster.run(program)
        verdict = f"{ranks} finished after {time(run.elapsed)} of simulated time"
    return _Pass(verdict, run, cluster._settings)


class _Pass(NamedTuple):
    verdict: str
    run: Run[None]
    settings: Settings

    def __str__(self) -> str:
        return self.verdict + text.of_pass(self.run, self.settings)

    def after(self, search: "_Pass") -> "_Pass":
        """This is the pass of a script's ranks, and the script has passed that search."""
        both = {*self.run.checked, *search.run.checked}
        checked = tuple(name for name in _checks.NAMES if name in both)
        return _Pass(search.verdict, dataclasses.replace(self.run, checked=checked), self.settings)


class _LoneProcess:
    """A script that runs as a cluster of one. Any ranks that it starts are another cluster."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._summaries: list[_Pass | str] = []
        self._has_launched = False
        self._last_failure: RankFailed | None = None
        self._trace: bytes | None = None

    def run(self, program: Callable[[], None]) -> Sequence[object]:
        options = self._options
        # The flags may name ranks that do not exist yet.
        own_slowdown = {rank: factor for rank, factor in options.straggler if rank == 0}
        cluster = _cluster(options, options.nnodes, 1, stragglers=own_slowdown, outages=[])
        _change(
            cluster,
            launch=self._launch,
            shown_local_ranks=None,
            is_private=_is_search(options) or options.dry_run,
        )
        try:
            summary = _simulate(cluster, program, options if options.crash_everywhere else None)
        except Ended as ended:
            raise ended.args[0] from None
        except RankFailed as error:
            is_ranks = self._last_failure and str(self._last_failure) in error.traceback
            if self._last_failure and is_ranks and not options.crash_everywhere:
                raise self._last_failure from None
            if options.crash_everywhere:
                raise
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
        if self._has_launched and options.crash_everywhere:
            return [each.after(summary) for each in self._summaries if isinstance(each, _Pass)] or [
                summary
            ]
        if self._has_launched:
            return self._summaries
        # It is the only rank after all, so all flags must make sense for it.
        cluster = _cluster(options, options.nnodes, 1)
        if _searches_ranks(options) or options.outage:
            summary = _simulate(cluster, program, options)
        return [summary]

    def _launch(
        self, request: Spawn | Torchrun, descriptors: list[int], trial: "Trial"
    ) -> RankFailed | None:
        self._has_launched = trial.has_launched = True
        options = self._options
        is_search = _searches_ranks(options)
        is_first = not trial.is_restart and not trial.preemptions
        summaries = self._summaries if is_first else []
        trial.pristine = trial.disk.copy() if is_search and trial.disk.is_private else None
        try:
            cluster, program = self._prepare(request, descriptors, is_first)
            _change(cluster, parent=trial)
            summaries.append(_simulate(cluster, program, options if is_search else None))
            return None
        except Error as error:
            if options.fake_cuda and request.ranks_per_node > (options.gpus_per_node or 1):
                error._surround(
                    after=f"The script has started {request.ranks_per_node} ranks on a node with "
                    f"{count(options.gpus_per_node or 1, 'GPU')}; --gpus-per-node gives it more."
                )
            is_awaited = isinstance(request, Spawn) and request.is_joined
            if not (isinstance(error, RankFailed) and is_awaited and not is_search):
                raise Ended(error) from None
            # As `spawn` raises it, the script may clean up or try again.
            self._last_failure = error
            summaries.append(f"the script went on after this failure: {error}")
            return error
        finally:
            if options.trace and os.path.isfile(options.trace):
                self._trace = Path(options.trace).read_bytes()

    def _prepare(
        self, request: Spawn | Torchrun, descriptors: list[int], is_first: bool
    ) -> tuple[Cluster, Callable[[], None]]:
        from ._rank import script

        options = self._options
        gpus = (options.gpus_per_node or 1) if options.fake_cuda else None
        changes: Any = {"gpus_per_node": gpus} | (
            {} if is_first else {"trace": None, "outages": []}
        )
        if isinstance(request, Spawn):
            # `spawn` restarts nothing. With --max-restarts, the whole script starts again.
            cluster = _cluster(
                options, options.nnodes, request.ranks_per_node, max_restarts=0, **changes
            )
            # `--master-port` and its like stand for variables of the shell.
            request = request._replace(
                environment=cluster._settings.variables | request.environment
            )
            start = Start(
                options.command[0],
                options.module,
                environment=request.environment,
                kept_variables=request.torchrun_variables,
            )
            _change(cluster, start=start)
            for descriptor in descriptors:
                os.set_inheritable(
                    descriptor, options.fresh_interpreters or options.check_determinism
                )
            return cluster, functools.partial(script.run_spawned, request, descriptors)
        cluster = _cluster(
            options,
            request.nodes if request.nodes > 1 else options.nnodes,
            request.ranks_per_node,
            max_restarts=0
            if options.crash_everywhere
            else request.max_restarts or options.max_restarts,
            **changes,
        )
        _change(
            cluster,
            variables=request.variables | cluster._settings.variables,
            shown_local_ranks=options.local_ranks_filter or request.shown_local_ranks,
            start=Start(request.command[0], request.is_module, request.folder, request.environment),
        )
        own = list(cluster._settings.environment(0, 0))
        return cluster, functools.partial(script.run_launched, request, own)
