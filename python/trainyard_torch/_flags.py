"""The command line of `trainyard-run`: torchrun's flags, and the settings of a cluster."""

import argparse
import contextlib
import math
import os
import shlex
from collections.abc import Sequence
from typing import Any

from . import __version__, _checks
from ._cluster import SHRINK_BUDGET
from ._settings import Outage

# torchrun's flags that say how real processes find each other, or where their logs go.
_IGNORED_OPTIONS = """rdzv-backend rdzv-endpoint rdzv-conf local-addr monitor-interval start-method
    log-dir logs-specs log-line-prefix-template event-log-handler numa-binding signals-to-handle
    exit-barrier-timeout duplicate-stdout-filters duplicate-stderr-filters""".split()

# torchrun's flags that only set a variable.
VARIABLES = {
    "master-addr": "MASTER_ADDR",
    "master-port": "MASTER_PORT",
    "rdzv-id": "TORCHELASTIC_RUN_ID",
    "role": "ROLE_NAME",
}

# All of torchrun's flags, with a value and without. These may be abbreviated or given as PET_NAME.
_TORCHRUN_OPTIONS = [
    *"nnodes nproc-per-node node-rank max-restarts local-ranks-filter shutdown-timeout".split(),
    *("redirects", "tee", *VARIABLES, *_IGNORED_OPTIONS),
]
_TORCHRUN_SWITCHES = ["module", "standalone", "run-path", "no-python", "virtual-local-rank"]


class Parser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(
            prog="trainyard-run",
            usage="%(prog)s [options] (script.py | -m module) [arguments]",
            description="Runs a torch.distributed program on a simulated cluster, in place of "
            "torchrun. Leave out --nproc-per-node for a script that calls "
            "torch.multiprocessing.spawn, and for -m accelerate.commands.launch. If the run fails, "
            "it prints a diagnosis and exits with status 1.",
            epilog="Flags may be spelled with _ for -. torchrun's flags may be given in its PET_* "
            "variables. Those for rendezvous and log files are accepted and have no effect.",
            # argparse would take a script's own `--n` or `--log` for an unclear flag of ours.
            allow_abbrev=False,
        )
        # Whether it takes a value, for each spelling of each flag.
        self._takes_value: dict[str, bool] = {}
        _add_flags(self)

    def add(self, name: str, *short: str, **how: Any) -> None:
        action = self.add_argument(*short, f"--{name}", **how)
        other_spelling = "--" + name.replace("-", "_")
        if "-" in name:
            hidden: Any = how | {"dest": action.dest, "help": argparse.SUPPRESS}
            self.add_argument(other_spelling, **hidden)
        for spelling in (*action.option_strings, other_spelling):
            self._takes_value[spelling] = action.nargs != 0

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        """`command` in the result is the script and its arguments."""
        flags, command = self._split(list(arguments))
        options = self.parse_args([*self._from_environment(), *flags])
        # torchrun drops one `--`, before the script or just after it.
        if "--" in command[:2]:
            command.remove("--")
        if not command:
            self.error("name a script, or a module after -m")
        if (options.explore is not None) + options.crash_everywhere + options.check_determinism > 1:
            self.error("give only one of --explore, --crash-everywhere and --check-determinism")
        if options.no_python:
            self.error("--no-python is not supported: only Python programs can be simulated")
        if options.virtual_local_rank:
            self.error("--virtual-local-rank is not supported; leave it out")
        if options.node_rank:
            self.error("--node-rank (PET_NODE_RANK) must be 0: this command simulates all nodes")
        if not options.module and not os.path.exists(command[0]):
            if command[:2] == ["accelerate", "launch"]:
                self.error("write `accelerate launch` as `-m accelerate.commands.launch`")
            self.error(f"there is no script {command[0]}")
        options.command = command
        return options

    def _split(self, words: list[str]) -> tuple[list[str], list[str]]:
        """Gives the flags, with their names in full, and the words that follow them."""
        flags = []
        while words and words[0].startswith("-") and words[0] != "--":
            name, equals, value = words.pop(0).partition("=")
            name = self._in_full(name)
            if name in ("--resume-args", "--resume_args") and not equals and words:
                # argparse would take a value that begins with a dash for a flag.
                equals, value = "=", words.pop(0)
            flags.append(name + equals + value)
            if self._takes_value.get(name) and not equals and words:
                flags.append(words.pop(0))
        return flags, words

    def _in_full(self, name: str) -> str:
        if name in self._takes_value or not name.startswith("--"):
            return name
        start = name[2:].replace("_", "-")
        fitting = [
            each for each in _TORCHRUN_OPTIONS + _TORCHRUN_SWITCHES if each.startswith(start)
        ]
        return f"--{fitting[0]}" if len(fitting) == 1 else name

    def _from_environment(self) -> list[str]:
        """These come first, so that the command line overrides them."""
        flags = []
        for name in _TORCHRUN_OPTIONS + _TORCHRUN_SWITCHES:
            variable = "PET_" + name.upper().replace("-", "_")
            value = os.environ.get(variable)
            if value is None:
                continue
            if name in _TORCHRUN_OPTIONS:
                flags.append(f"--{name}={value}")
            elif not value.isdecimal():
                self.error(f"{variable} is {value!r}; it must be 0 or 1")
            elif int(value):
                flags.append(f"--{name}")
        return flags


def _add_flags(parser: Parser) -> None:
    add = parser.add
    add("version", action="version", version=f"%(prog)s {__version__}")
    add("nproc-per-node", type=_ranks, metavar="N|gpu|cpu|auto", help="ranks on each node (1)")
    add("nnodes", type=_nodes, metavar="N", help="nodes, all simulated here (1)")
    add("module", "-m", action="store_true", help="run a module, as python -m does")
    add("max-restarts", type=int, default=0, metavar="N", help="restarts after a rank fails (0)")
    add(
        "local-ranks-filter",
        type=_local_ranks,
        metavar="RANK,...",
        help="show the output of only these ranks of each node",
    )
    add(
        "shutdown-timeout",
        type=_seconds,
        default=os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "30"),
        metavar="SECONDS",
        help="from SIGTERM to SIGKILL for the other ranks when one has failed (30)",
    )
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
    add("explore", type=_schedules, metavar="N", help="run under N hostile schedules")
    add(
        "crash-everywhere",
        action="store_true",
        help="restart from each state in which a crash or SIGTERM can leave the files",
    )
    add("check-determinism", action="store_true", help="run several times, and compare the runs")
    add(
        "resume-args",
        type=_words,
        default=[],
        metavar='"ARG ..."',
        help="added to the script's arguments at a restart",
    )
    add(
        "real-files",
        action="append",
        default=[],
        metavar="PATH",
        help="let a search change the files under this path, which it otherwise keeps private",
    )
    add(
        "local-disk",
        dest="local_disks",
        action="append",
        default=[],
        metavar="PATH",
        help="give each node a folder of its own at this path",
    )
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
        help="ethernet-10g, ideal, a machine such as dgx-h100, or a file (the GPU's with "
        "--gpu or --dry-run, or else ethernet-10g)",
    )
    add("trace", metavar="FILE", help="write a timeline that Perfetto opens")
    add(
        "fake-cuda",
        action="store_true",
        default=True,
        help="give the nodes simulated GPUs (the default)",
    )
    add("no-fake-cuda", dest="fake_cuda", action="store_false", help="give the nodes no GPUs")
    add(
        "gpus-per-node",
        type=int,
        metavar="N",
        help="GPUs in each node (one for each rank; 2 unless --nproc-per-node gives a number)",
    )
    add("gpu", metavar="MODEL", help="h100 (the default), a100, a100-40gb, h200, b200 or gb200")
    add("gpu-memory", metavar="SIZE", help="in place of that GPU's own, as 24GiB")
    add("peak", metavar="FLOPS", help="its bf16 operations a second, as 989TFLOPS")
    add("memory-bandwidth", metavar="RATE", help="the rate of its memory, as 2.4TB/s")
    add("matrix-share", metavar="SHARE", help="the share of the peak that its products reach")
    add("attention-share", metavar="SHARE", help="the share of the peak that attention reaches")
    add("dry-run", action="store_true", help="give large tensors no values, to run the full size")
    add(
        "ranks-run",
        type=int,
        metavar="N",
        help="the most ranks of a dry run that run (all up to 64, and a few of more)",
    )
    add("steps", type=int, metavar="N", help="end well after N optimizer steps")
    add("json", metavar="FILE", help="write the answer as JSON")
    add("report", metavar="FILE", help="write the answer as a page of HTML")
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
        help="multiply the times that a rank computes",
    )
    add("noise", type=float, metavar="SIGMA", help="vary those times; 0.1 is about 10%%")
    add("time-limit", type=float, metavar="SECONDS", help="fail after this simulated time")
    add(
        "wall-limit",
        type=float,
        default=60.0,
        metavar="SECONDS",
        help="fail if a rank runs this long in real time without waiting (60; inf for no limit)",
    )
    for name, variable in VARIABLES.items():
        add(name, dest=variable, help=argparse.SUPPRESS)
    for name in _IGNORED_OPTIONS:
        add(name, help=argparse.SUPPRESS)
    add("redirects", "-r", help=argparse.SUPPRESS)
    add("tee", "-t", help=argparse.SUPPRESS)
    add("node-rank", type=int, default=0, help=argparse.SUPPRESS)
    for name in ("standalone", "run-path", "no-python", "virtual-local-rank"):
        add(name, action="store_true", help=argparse.SUPPRESS)


def _local_ranks(text: str) -> frozenset[int] | None:
    numbers = text.split(",") if text else []
    if not all(number.strip().isdecimal() for number in numbers):
        raise argparse.ArgumentTypeError(f"give local ranks, as 0,1, not {text!r}")
    return frozenset(map(int, numbers)) or None


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} cannot be split into words: {error}") from None


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"give 0 or more seconds, not {text!r}")


def _count(what: str, text: str) -> int:
    with contextlib.suppress(ValueError):
        if int(text) > 0:
            return int(text)
    raise argparse.ArgumentTypeError(f"give the number of {what}, not {text!r}")


def _schedules(text: str) -> int:
    return _count("schedules to try", text)


def _ranks(text: str) -> int | str:
    return text if text in ("auto", "cpu", "gpu") else _count("ranks to simulate", text)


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
