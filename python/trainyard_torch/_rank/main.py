"""A rank from its start to its last message."""

import faulthandler
import functools
import os
import pickle
import random
import signal
import sys
import traceback
from collections.abc import Callable
from typing import NamedTuple

import cloudpickle
import torch

from .. import _coverage
from .._frames import Frame, Origin, Owner, owner
from .._protocol import DUMP_STACKS, Raised, Returned, Setup
from .._script import Script
from . import (
    children,
    distributed,
    files,
    launching,
    measuring,
    node,
    pace,
    pacing,
    patches,
    patching,
    preemption,
    preloading,
    process,
    recording,
    scheduler,
    timeline,
    work,
)
from .checks import in_flight, steps
from .dry import reads
from .gpu import generator, holders, lifecycle, ownership, streams
from .gpu.memory import leaving_the_rank
from .shared_memory import SharedMemory
from .termination import HostChannel


class Program(NamedTuple):
    """What every rank runs."""

    function: Callable[[], object]
    fakes_cuda: bool
    is_dry: bool
    preloads: preloading.Request | None = None


def prepare(program: Program) -> None:
    """The part of a rank's start that is the same for all, and so can come before their fork."""
    if program.fakes_cuda:
        lifecycle.install(program.is_dry)
    distributed.register_backend()
    patching.apply(patches.table(program.fakes_cuda, program.is_dry))
    steps.watch()


def run(program: Program, setup: Setup, socket: int, memory: int) -> None:
    """The last two are the descriptors of the socket to the host, and of the shared memory."""
    shared = SharedMemory(memory)
    host = HostChannel(socket, setup, shared)
    if setup.watching:
        files.watch(setup.watching, host)
    if setup.may_launch:
        launching.allow(host)
    os.environ.update(setup.environment)
    node.enter(setup.node)
    children.guard(setup.rank, setup.refusals)
    pacing.limit(setup.wall_limit)
    process.open_standard_streams()
    process.keep_temporary_files_in(os.path.dirname(os.environ["TRAINYARD_DIR"]))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.enable(2)
    faulthandler.register(DUMP_STACKS, host.descriptor)
    # The host learns of this process's death when its socket closes, so no child may hold that.
    os.register_at_fork(after_in_child=host.disown)
    # As under torchrun, so that results do not depend on the number of cores. It cannot come before
    # the fork, at which LLVM's OpenMP forgets it.
    torch.set_num_threads(1)
    if torch.version.cuda and not program.fakes_cuda:
        lifecycle.start_autograd()
    _seed_generators(setup.seed)
    rank = scheduler.active = scheduler.Scheduler(setup, host, shared)
    rank.on_delivery = in_flight.release
    _start_timeline(setup)
    preemption.plan(setup.preemption)
    if setup.records:
        recording.start()
    measurement = _coverage.Measurement()
    last: Returned | Raised
    try:
        files.reopen_inherited()
        rank.dawdle("start", Origin((_first_line(program.function),)))
        pickled = _pickle(_call(program))
        if not rank.is_own_process():
            return
        _finish(rank)
        checked = frozenset(node.checked)
        measures = measuring.finish(steps.was_cut_short)
        last = Returned(pickled, measurement.finish(), rank.report(), checked, measures)
    except BaseException as error:
        if not rank.is_own_process():
            raise
        unwaited = in_flight.unwaited_calls()
        last = Raised(*_describe(error), unwaited, measurement.finish(), _remarks(error))
    scheduler.flush_output()
    rank.tell(last)


def _start_timeline(setup: Setup) -> None:
    host = timeline.host
    host.time = setup.now
    host.learn = lambda mark: scheduler.current().learn(mark)
    host.traced = [] if setup.traces_kernels else None
    pace.start(setup)
    measuring.start()


def _seed_generators(seed: int) -> None:
    """Each real process seeds them at random. Here they differ between ranks too, but repeat."""
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    generator.make_defaults(seed)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed(seed)


def _first_line(function: object) -> Frame:
    while isinstance(function, functools.partial):
        function = function.func
    if code := getattr(function, "__code__", None):
        return Frame(code.co_filename, code.co_firstlineno, code.co_name)
    return Frame(function.command[0] if isinstance(function, Script) else "the program", 1, "")


def _call(program: Program) -> object:
    try:
        return program.function()
    except SystemExit as exit:
        if exit.code not in (None, 0):
            raise
        return None


def _finish(rank: scheduler.Scheduler) -> None:
    process.wind_down()
    ownership.check()
    streams.synchronize(None)
    rank.finish_calls()
    work.complete_finished_futures()
    streams.synchronize(None)
    rank.catch_up()
    # A call may be meant to span steps.
    if not rank.is_stopped:
        in_flight.finish()
    steps.finish()


def _pickle(output: object) -> bytes:
    try:
        with leaving_the_rank():
            return cloudpickle.dumps(output)
    except Exception as error:
        raise pickle.PicklingError(
            f"the {type(output).__name__} that the rank returned cannot be pickled: {error}. "
            "Return plain data, such as numbers, tensors or a state_dict()."
        ) from None


def _describe(error: BaseException) -> tuple[str, str]:
    """What happened in a line, and the traceback from the user's first frame on."""
    frames = error.__traceback__
    while frames and owner(frames.tb_frame.f_code.co_filename) >= Owner.PYTHON:
        frames = frames.tb_next
    report = traceback.TracebackException(type(error), error, frames)
    # Of trainyard's own frames, only the one that has raised can mean something.
    report.stack[:-1] = [f for f in report.stack[:-1] if owner(f.filename) != Owner.TRAINYARD]
    text = "".join(report.format())
    if isinstance(error, SystemExit):
        return f"called sys.exit({error.code!r})", text
    return f"raised {type(error).__name__}", text


def _remarks(error: BaseException) -> str:
    message, holdings = holders.last_shortage
    if message and message in str(error):
        return f"\nThis held the GPU's memory then:{holdings}"
    return reads.describe()
