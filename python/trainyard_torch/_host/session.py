"""One use of a cluster: its fork server, and the jobs that the simulator runs with it."""

import dataclasses
import functools
import shutil
import tempfile
import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import cloudpickle
import torch

from .. import _coverage
from .._errors import Error, InvalidInput, RankFailed
from .._native import MemoryFile, Simulator, SimulatorError
from .._protocol import Turn
from .._rank import patches
from .._rank.main import Program
from .._results import RankStats, Run
from .._settings import Settings
from . import diagnosis
from .fork_server import ForkServer
from .job import Job, Plan, PlannedCrash

if TYPE_CHECKING:
    from .._native import Finished, Totals

T = TypeVar("T")

# pytest leaves this file out of its tracebacks. The lines that matter are in the message.
__tracebackhide__ = True


class Session:
    def __init__(self, settings: Settings, function: Callable[[], object]) -> None:
        _warn_of_untested_version()
        self._settings = settings
        self._pickled = _pickle(function) if settings.fresh_interpreters else None
        self._server = ForkServer(
            Program(function, settings.fake_cuda), settings.fresh_interpreters
        )
        # The jobs of the last run.
        self.jobs: list[Job] = []

    def __enter__(self) -> "Session":
        try:
            self._server.open()
        except BaseException:
            self._server.close()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self._server.close()

    def run(self, simulator: Simulator, plan: Plan) -> Run[Any]:
        """Runs a job to its end. After a crash all ranks start again, as they do under torchrun."""
        folder, lost_time, failures = self._new_folder(), 0.0, 0
        self.jobs = []
        try:
            while True:
                host = _Host(functools.partial(self._new_job, plan, folder))
                try:
                    run = host.result(self._simulate(simulator.run, host))
                    elapsed = lost_time + run.elapsed
                    return dataclasses.replace(run, elapsed=elapsed, restarts=plan.restarts)
                except PlannedCrash:
                    plan = dataclasses.replace(plan, crash=None)
                except RankFailed as error:
                    failures += 1
                    if failures > self._settings.max_restarts:
                        raise
                    self.jobs[-1].printer.print("stderr", f"{error}\nAll ranks start again.\n")
                lost_time += self.jobs[-1].ledger.now
                plan = dataclasses.replace(plan, restarts=plan.restarts + 1)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def explore(
        self, simulator: Simulator, schedules: int, check: Callable[[Run[Any]], object] | None
    ) -> int:
        def next_job() -> Job:
            earlier, self.jobs = self.jobs, []
            for job in earlier:
                shutil.rmtree(job.folder, ignore_errors=True)
            plan = Plan(is_exploring=True, is_quiet=bool(earlier))
            return self._new_job(plan, self._new_folder())

        return self._simulate(
            lambda host: simulator.explore(host, schedules), _Host(next_job, check)
        )

    def _new_folder(self) -> str:
        return tempfile.mkdtemp(prefix="run-", dir=self._server.folder)

    def _new_job(self, plan: Plan, folder: str) -> Job:
        self.jobs.append(Job(self._server, self._settings, plan, folder, self._pickled))
        return self.jobs[-1]

    def _simulate(self, simulate: Callable[["_Host"], T], host: "_Host") -> T:
        """Simulates on another thread, as this one may have to take a Ctrl-C."""
        outcome: list[Any] = []
        has_ended = threading.Event()

        def work() -> None:
            try:
                try:
                    outcome.append(simulate(host))
                finally:
                    host.end_job()
            except BaseException as error:
                outcome[:] = [error]
            has_ended.set()

        thread = threading.Thread(target=work, name="trainyard", daemon=True)
        try:
            thread.start()
            # A signal may go to any thread, and is then noticed only when this one wakes.
            while not has_ended.wait(0.1):
                pass
        except BaseException:
            host.is_interrupted = True
            self._server.interrupt()
            has_ended.wait(5)
            raise
        thread.join()
        _coverage.merge(host.coverage)
        result = outcome.pop()
        if isinstance(result, SimulatorError):
            host.raise_failure(*result.args)
        if isinstance(result, BaseException):
            raise result
        return result


class _Host:
    """What the simulator's trainers call. Runs come one after another, and each gets a job."""

    def __init__(
        self, next_job: Callable[[], Job], check: Callable[[Run[Any]], object] | None = None
    ) -> None:
        self.is_interrupted = False
        self.coverage: list[bytes] = []
        self._next_job, self._check = next_job, check
        self._job: Job | None = None
        self._started: set[int] = set()
        # The first job that has not passed, and its exception unless the simulator ended it.
        # A search may run it once more, for the trace.
        self._suspect: Job | None = None
        self._exception: BaseException | None = None

    def start(self, rank: int) -> MemoryFile:
        if self.is_interrupted:
            raise KeyboardInterrupt
        if self._job is None or rank in self._started:
            self.end_job()
            self._job, self._started = self._next_job(), set()
            self._suspect = self._suspect or self._job
        self._started.add(rank)
        return self._job.memory

    def resume(self, rank: int, now: float, replies: list["Finished"]) -> Turn | None:
        assert self._job
        try:
            return self._job.resume(rank, now, replies)
        except BaseException as error:
            self._note(error)
            raise

    def check(self, totals: "Totals") -> None:
        try:
            self.end_job()
            if self._check:
                self._check(self.result(totals))
        except BaseException as error:
            self._note(error)
            raise
        if self._suspect is self._job:
            self._suspect = None

    def end_job(self) -> None:
        if self._job:
            self._job.close()
            self.coverage += set(self._job.coverage) - set(self.coverage)

    def result(self, totals: "Totals") -> Run[Any]:
        assert self._job
        elapsed, ranks = totals
        return Run(self._job.outputs(), elapsed, [RankStats(*rank) for rank in ranks])

    def raise_failure(self, kind: str, message: str, schedule: str | None) -> NoReturn:
        """Raises the failure that the simulator has reported, in PyTorch's terms."""
        error, job = self._exception, self._suspect
        if job and not isinstance(error, PlannedCrash):
            job.printer.release()
        if error is None:
            error = _translate(job, kind, message.removesuffix(schedule or "").rstrip())
        if isinstance(error, Error):
            error.__traceback__ = None
        if schedule is None:
            raise error from error.__cause__
        if isinstance(error, Error):
            raise error._surround(after=schedule) from None
        raise Error(f"the check failed: {type(error).__name__}: {error}\n{schedule}") from error

    def _note(self, error: BaseException) -> None:
        if self._suspect is self._job and self._exception is None:
            self._exception = error


def _translate(job: Job | None, kind: str, message: str) -> Error:
    if job and kind == "Deadlock":
        return diagnosis.deadlock(job.ledger)
    if job and kind == "TimeLimit":
        return diagnosis.time_limit(job.ledger, message.splitlines()[0])
    if job and kind == "Mismatch" and (calls := job.ledger.disputed_collective()):
        return diagnosis.mismatch(calls)
    return InvalidInput(message) if kind in ("InvalidInput", "Io") else Error(message)


def _pickle(function: Callable[[], object]) -> bytes:
    try:
        return cloudpickle.dumps(function)
    except Exception as error:
        raise InvalidInput(
            f"with fresh_interpreters, the function and its arguments must be picklable: {error}"
        ) from error


def _warn_of_untested_version() -> None:
    version = ".".join(torch.__version__.split(".")[:2])
    if version not in patches.TESTED_VERSIONS:
        tested = ", ".join(patches.TESTED_VERSIONS)
        message = f"trainyard is tested with PyTorch {tested}, and not with {torch.__version__}"
        warnings.warn(message, stacklevel=5)
