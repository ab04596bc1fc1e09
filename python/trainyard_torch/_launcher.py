"""`trainyard-run`: torchrun's command line, on the simulator."""

import argparse
import dataclasses
import functools
import importlib.metadata
import os
import runpy
import signal
import sys
from collections.abc import Sequence
from typing import Any

from . import _checks
from ._cluster import SHRINK_BUDGET, Cluster
from ._errors import Error, InvalidInput
from ._settings import Outage
from ._words import count, time

# torchrun's flags that say how real processes find each other, or where their logs go.
_IGNORED_OPTIONS = """rdzv-backend rdzv-endpoint rdzv-conf local-addr monitor-interval start-method
    log-dir logs-specs log-line-prefix-template local-ranks-filter event-log-handler numa-binding
    signals-to-handle shutdown-timeout exit-barrier-timeout""".split()

# torchrun's flags that only set a variable.
_VARIABLES = {
    "master-addr": "MASTER_ADDR",
    "master-port": "MASTER_PORT",
    "rdzv-id": "TORCHELASTIC_RUN_ID",
    "role": "ROLE_NAME",
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command[:1] == ["--"]:
        del options.command[0]
    if not options.command:
        parser.error("name a script, or a module after -m")
    if options.no_python:
        parser.error("--no-python is not supported: only Python programs can be simulated")
    if options.node_rank:
        parser.error("--node-rank must be 0: this one command simulates all nodes")
    if not options.module and not os.path.exists(options.command[0]):
        parser.error(f"there is no script {options.command[0]}")
    program = functools.partial(_run_as_main, options.command, options.module)
    try:
        cluster = _cluster(options)
        if options.explore is None:
            summary = f"finished after {time(cluster.run(program).elapsed)} of simulated time"
        else:
            summary = f"passed {count(cluster.explore(options.explore, program).runs, 'schedule')}"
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
    print(f"trainyard-run: {count(cluster.size, 'rank')} {summary}", file=sys.stderr)
    return 0


def _cluster(options: argparse.Namespace) -> Cluster:
    cluster = Cluster(
        options.nnodes * options.nproc_per_node,
        ranks_per_node=options.nproc_per_node,
        seed=options.seed,
        network=options.network,
        stragglers=dict(options.straggler),
        noise=options.noise,
        time_limit=options.time_limit,
        wall_limit=options.wall_limit,
        trace=options.trace,
        max_restarts=options.max_restarts,
        restart_delay=options.restart_delay,
        failure_timeout=options.failure_timeout,
        outages=options.outage,
        shrink_budget=options.shrink_budget,
        fake_cuda=options.fake_cuda,
        gpus_per_node=options.gpus_per_node,
        gpu=options.gpu,
        gpu_memory=options.gpu_memory,
        allow=options.allow,
        fresh_interpreters=options.fresh_interpreters,
    )
    given = {name: getattr(options, name) for name in _VARIABLES.values()}
    variables = {name: value for name, value in given.items() if value is not None}
    cluster._settings = dataclasses.replace(cluster._settings, is_script=True, variables=variables)
    return cluster


def _run_as_main(command: list[str], is_module: bool) -> None:
    """What `python script.py` or `python -m module` does."""
    sys.argv = list(command)
    if is_module:
        sys.path.insert(0, os.getcwd())
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(command[0])))
        runpy.run_path(os.path.abspath(command[0]), run_name="__main__")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trainyard-run",
        usage="%(prog)s [options] (script.py | -m module) [arguments]",
        description="Runs a torch.distributed program on a simulated cluster, in place of "
        "torchrun. If the run fails, it prints a diagnosis and exits with status 1.",
        epilog="Flags may be spelled with _ for -. torchrun's flags for rendezvous and logs are "
        "accepted and have no effect.",
    )

    def add(name: str, *short: str, **how: Any) -> None:
        spellings = dict.fromkeys([*short, f"--{name}"])
        action = parser.add_argument(*spellings, **how)
        if "-" in name:
            hidden: Any = how | {"dest": action.dest, "help": argparse.SUPPRESS}
            parser.add_argument("--" + name.replace("-", "_"), **hidden)

    version = importlib.metadata.version("trainyard-torch")
    add("version", action="version", version=f"%(prog)s {version}")
    add("nproc-per-node", type=_ranks, default=1, metavar="N", help="ranks on each node (1)")
    add("nnodes", type=_nodes, default=1, metavar="N", help="nodes, all simulated here (1)")
    add("module", "-m", action="store_true", help="run a module, as python -m does")
    add("max-restarts", type=int, default=0, metavar="N", help="restarts after a rank fails (0)")
    add(
        "restart-delay",
        type=float,
        default=0.0,
        metavar="SECONDS",
        help="the simulated time that a restart takes (0)",
    )
    add(
        "failure-timeout",
        type=float,
        metavar="SECONDS",
        help="notice a dead rank only after this simulated time, and give up one that is cut off",
    )
    add(
        "outage",
        type=_outage,
        action="append",
        default=[],
        metavar="RANKS:START:END[:SLOWDOWN]",
        help="cut or slow the links to some ranks, as 2,3:10:20",
    )
    add("explore", type=int, metavar="N", help="run under N hostile schedules")
    add(
        "shrink-budget",
        type=int,
        default=SHRINK_BUDGET,
        metavar="N",
        help=f"runs for shrinking a schedule that fails ({SHRINK_BUDGET}; 0 for none)",
    )
    add(
        "network",
        metavar="NAME|FILE",
        help="ethernet-10g, ideal, dgx-a100, dgx-h100, or a calibrated file (that of --gpu, or "
        "else ethernet-10g)",
    )
    add("trace", metavar="FILE", help="write a timeline that Perfetto opens")
    add("fake-cuda", action="store_true", help="let every CUDA device mean the CPU")
    add("no-fake-cuda", dest="fake_cuda", action="store_false", help="give the nodes no GPUs")
    add("gpus-per-node", type=int, metavar="N", help="GPUs in each node (one for each rank)")
    add("gpu", metavar="MODEL", help="h100 (the default), a100 or a100-40gb; brings its network")
    add("gpu-memory", metavar="SIZE", help="in place of that GPU's own, as 24GiB")
    add(
        "allow",
        type=lambda text: text.split(","),
        action="extend",
        default=[],
        metavar="CHECK,...",
        help=f"turn off some of the checks {', '.join(_checks.NAMES)}",
    )
    add("fresh-interpreters", action="store_true", help="give each rank its own hash seed")
    add("seed", type=int, default=0, metavar="N", help="for timing and unseeded generators (0)")
    add(
        "straggler",
        type=_straggler,
        action="append",
        default=[],
        metavar="RANK:FACTOR",
        help="multiply the times that a rank spends",
    )
    add("noise", type=float, metavar="SIGMA", help="vary the times spent; 0.1 is about 10%%")
    add("time-limit", type=float, metavar="SECONDS", help="fail after this simulated time")
    add(
        "wall-limit",
        type=float,
        default=60.0,
        metavar="SECONDS",
        help="fail if a rank runs this long in real time without waiting (60; inf for no limit)",
    )
    for name, variable in _VARIABLES.items():
        add(name, dest=variable, help=argparse.SUPPRESS)
    for name in _IGNORED_OPTIONS:
        add(name, help=argparse.SUPPRESS)
    add("redirects", "-r", help=argparse.SUPPRESS)
    add("tee", "-t", help=argparse.SUPPRESS)
    add("node-rank", type=int, default=0, help=argparse.SUPPRESS)
    for name in ("standalone", "run-path", "no-python"):
        add(name, action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    # Otherwise argparse would take a script's own `--n` or `--log` for an unclear flag of ours.
    parser.allow_abbrev = False
    return parser


def _ranks(text: str) -> int:
    if text in ("auto", "cpu"):
        return len(os.sched_getaffinity(0))
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"give the number of ranks to simulate, not {text!r}")
    return int(text)


def _nodes(text: str) -> int:
    """Of torchrun's elastic `least:most`, all nodes come."""
    numbers = text.split(":")
    if len(numbers) > 2 or not all(number.isdecimal() and int(number) for number in numbers):
        raise argparse.ArgumentTypeError(f"give the number of nodes to simulate, not {text!r}")
    return int(numbers[-1])


def _outage(text: str) -> Outage:
    try:
        ranks, *numbers = text.split(":")
        return Outage([int(rank) for rank in ranks.split(",")], *map(float, numbers))
    except (TypeError, ValueError):
        raise argparse.ArgumentTypeError(
            f"give ranks, a start, an end and perhaps a slowdown, as 2,3:10:20, not {text!r}"
        ) from None


def _straggler(text: str) -> tuple[int, float]:
    try:
        rank, factor = text.split(":")
        return int(rank), float(factor)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"give a rank and a factor, as 3:2.5, not {text!r}"
        ) from None
