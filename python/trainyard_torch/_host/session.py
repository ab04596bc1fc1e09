"""One use of a cluster: a run or a search of the library's, and the fork server that serves it."""

import concurrent.futures
import contextlib
import dataclasses
import os
import queue
import random
import tempfile
import threading
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch

from .. import _checks, _coverage
from .. import _comparison as comparison
from .._errors import Error, InvalidInput
from .._launch import Ended
from .._native import Failure, Simulator, SimulatorError
from .._protocol import Call
from .._rank import patches, preloading
from .._rank.main import Program
from .._results import Run
from .._settings import Settings
from . import findings, pickling, resume, summary, traces
from .checks import Tested
from .crashes import CrashSearch
from .files.disk import Disk
from .fork_server import ForkServer, Fresh, remove_folder
from .gauges import Gauges
from .job import Job, RunFailed
from .meter import Meter
from .output import Printer
from .plan import Output, Plan
from .trial import Steps, Trial

if TYPE_CHECKING:
    from .._native import Totals

T = TypeVar("T")

# pytest leaves this file out of its tracebacks. The lines that matter are in the message.
__tracebackhide__ = True


class Session:
    """`method` is the one of `Cluster` that has been called.

    With a number of `hash_seeds`, ranks are forks of so many new interpreters, and not of the
    caller. If it `repeats` an earlier session, it does not show the output of its first run.
    """

    def __init__(
        self,
        settings: Settings,
        function: Callable[[], object],
        method: str,
        hash_seeds: int = 0,
        repeats: bool = False,
    ) -> None:
        if not repeats:
            _warn_of_untested_version()
        self._settings = settings
        self._method = method
        self._function = function
        self._hash_seeds = hash_seeds
        self._servers: list[ForkServer] = []
        self._exits = contextlib.ExitStack()
        self._coverage: set[bytes] = set()
        self._repeats = repeats
        self._meter = Meter(method)
        self._is_interrupted = False
        # Those of the latest run.
        self._gauges = Gauges()
        # What the simulator's thread wants done on the caller's. None says that it has ended.
        self._errands = queue.SimpleQueue[Callable[[], None] | None]()
        self._first_printer = Printer(holds_back=repeats)
        # The printer of the last run whose output was not what was expected.
        self._differing: Printer | None = None
        # The first run's outputs, as far as they have been compared with another's.
        self._compared: dict[int, Output] = {}

    def __enter__(self) -> "Session":
        with contextlib.ExitStack() as exits:
            self._folder = os.path.realpath(tempfile.mkdtemp(prefix="trainyard-"))
            exits.callback(remove_folder, self._folder)
            for program in self._programs():
                self._servers.append(server := ForkServer(program, self._folder))
                exits.callback(server.close)
                server.open()
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._exits.close()

    def _programs(self) -> Sequence[Program | Fresh]:
        settings = self._settings
        if not self._hash_seeds:
            preloads = _preloads(settings, self._method)
            return [Program(self._function, settings.fake_cuda, settings.dry_run, preloads)]
        file = Path(self._folder, "function")
        file.write_bytes(_pickle(self._function))
        draw = random.Random(settings.seed)
        seeds = [draw.randrange(1, 2**32) for _ in range(self._hash_seeds)]
        return [Fresh(seed, settings.fake_cuda, settings.dry_run, str(file)) for seed in seeds]

    def run(self, simulator: Simulator) -> Run[Any]:
        try:
            totals = self.simulate(simulator.run)
        except InvalidInput:
            raise
        except Error:
            traces.complete(self._settings, self._gauges.kernels)
            raise
        traces.complete(self._settings, self._gauges.kernels)
        return summary.of_run(totals, self._settings)

    def explore(
        self, simulator: Simulator, schedules: int, check: Callable[[Run[Any]], object] | None
    ) -> int:
        one_at_a_time = threading.Lock()
        self._meter.planned = schedules

        def judge(totals: "Totals") -> None:
            try:
                if check:
                    with one_at_a_time:
                        check(summary.of_run(totals, self._settings))
            except BaseException as cause:
                assert totals[0][0]
                printer = totals[0][0].trial.printer
                printer.run_has_failed = True
                raise RunFailed(findings.of_check(cause), printer) from None

        return self.simulate(lambda session: simulator.explore(session, schedules, judge))

    def check_determinism(self, simulator: Simulator) -> Run[Any]:
        """Gives the first run, without its times."""
        self.simulate(simulator.check_determinism)
        outputs = list(self._compared.values())
        has_steps, has_data = outputs[0].trial.steps, outputs[0].tested.has_data
        if not has_steps and not has_data and all(each.value is None for each in outputs):
            what = "the ranks send no data, make no step and return nothing that could be compared"
            _checks.fail("nothing-tested", what, self._settings.allow)
        return summary.of_run(([*outputs], 0.0, [], 0), self._settings)

    def crash_everywhere(self, has_resume_args: bool) -> tuple[int, Run[Any]]:
        """Gives the crashes that were tried, and the run without one, without its times."""

        def run(trial: Trial, trace: Any) -> list[Any]:
            changes: Any = {"trace": trace}
            # An outage need not meet the traffic of a run that is shorter.
            if trial.is_restart or trial.preemptions:
                changes["outages"] = []
            # A second restart would hide a first that fails.
            simulator = Simulator(dataclasses.replace(self._settings, max_restarts=0, **changes))
            job = self._job(trial, owns_disk=False)
            try:
                return simulator.run(_OneRun(job))[0]
            except SimulatorError as failure:
                error, _ = self._blame(*failure.args)
            raise error.args[0] if isinstance(error, Ended) else error

        def search(_: Session) -> tuple[int, list[Output]]:
            return CrashSearch(
                self._settings, self._folder, run, self._meter, has_resume_args
            ).search()

        crashes, outputs = self.simulate(search)
        return crashes, summary.of_run(([*outputs], 0.0, [], 0), self._settings)

    def simulate(self, search: Callable[["Session"], T]) -> T:
        """Simulates on another thread, as this one may have to take a Ctrl-C."""
        outcome: list[Any] = []
        has_ended = threading.Event()

        def work() -> None:
            try:
                outcome.append(search(self))
            except BaseException as error:
                outcome.append(error)
            has_ended.set()
            self._errands.put(None)

        thread = threading.Thread(target=work, name="trainyard", daemon=True)
        try:
            thread.start()
            # A signal may go to any thread, and is then noticed only when this one wakes.
            while not has_ended.is_set():
                with contextlib.suppress(queue.Empty):
                    if errand := self._errands.get(timeout=0.1):
                        errand()
        except BaseException:
            self._is_interrupted = True
            for server in self._servers:
                server.interrupt()
            has_ended.wait(5)
            raise
        finally:
            self._meter.wipe()
        thread.join()
        _coverage.merge(self._coverage)
        result = outcome.pop()
        if isinstance(result, SimulatorError):
            self._raise(*result.args)
        if isinstance(result, BaseException):
            raise result
        return result

    def _on_callers_thread(self, function: Callable[[], T]) -> T:
        """A script's own ranks are simulated from there, so that a Ctrl-C ends them too."""
        future = concurrent.futures.Future[T]()

        def errand() -> None:
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
                if not isinstance(error, Exception):
                    raise

        self._errands.put(errand)
        return future.result()

    # `src/subject.rs` calls the next three for the library.

    def begin(self, is_first: bool, is_twin: bool) -> Job:
        settings = self._settings
        parent = settings.parent
        if parent and self._method == "run":
            return self._job(parent, owns_disk=False)
        # A script goes on with the files of its ranks' first run.
        is_parents = parent is not None and is_first and not self._repeats
        if parent and parent.pristine:
            disk = parent.disk if is_parents else parent.pristine.copy()
        elif "/" in settings.real_files or self._method == "run" and not settings.is_private:
            disk = Disk.real(settings, self._folder)
        else:
            disk = Disk.private(settings, self._folder)
        printer = self._first_printer if is_first else Printer(holds_back=True)
        steps: Steps | None = {} if self._method == "check_determinism" else None
        return self._job(Trial(disk, printer, int(is_twin), steps=steps), owns_disk=not is_parents)

    def difference(self, expected: Output, found: Output) -> comparison.Difference | None:
        self._compared[expected.rank] = expected
        difference = comparison.between_outputs(expected.value, found.value)
        if difference:
            self._differing = found.trial.printer
        elif expected.rank == 0 and expected.trial.steps:
            if step := resume.between_runs(expected.trial.steps, found.trial.steps or {}):
                raise RunFailed(
                    findings.not_deterministic(f"in training\n{step}"), found.trial.printer
                )
        return difference

    def fingerprint(self, rank: int, call: Call, digest: int) -> tuple[int, int] | None:
        return comparison.fingerprint(rank, call, digest)

    def _job(self, trial: Trial, owns_disk: bool) -> Job:
        if self._is_interrupted:
            raise KeyboardInterrupt
        self._meter.note_run()
        gauges = self._gauges = Gauges()
        plan = Plan(
            self._settings,
            self._servers,
            self._method,
            trial,
            self._folder,
            Tested(),
            gauges,
            self._coverage,
            self._on_callers_thread,
        )
        return Job(plan, owns_disk)

    def _blame(self, failure: Failure) -> tuple[BaseException, Printer | None]:
        """The exception for a failure, and the printer of the run that is to blame."""
        error = failure.cause or findings.of_search(failure, self._settings)
        printer = self._differing if failure.difference else None
        if isinstance(error, RunFailed):
            printer = error.printer
            error = error.error
        if isinstance(error, Error):
            error._surround(after=findings.of_shortcuts(error, self._settings))
            error._surround(after=failure.schedule or "")
        return error, printer

    def _raise(self, failure: Failure) -> NoReturn:
        error, printer = self._blame(failure)
        parent = self._settings.parent
        is_own = not (parent and printer is parent.printer)
        # If the first run has failed, shrinking has only repeated what it has printed.
        if printer and is_own and not self._first_printer.run_has_failed:
            printer.release()
        raise error from error.__cause__


class _OneRun:
    """Stands for the session, for a run whose job is ready."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def begin(self, is_first: bool, is_twin: bool) -> Job:
        return self._job


def _preloads(settings: Settings, method: str) -> preloading.Request | None:
    start = settings.start
    # A process that may start ranks has its questions about the environment noted.
    if not start or settings.launch or (method == "run" and len(settings.present) == 1):
        return None
    given = settings.environment(0, 0)
    kept = given.keys() if start.kept_variables is None else start.kept_variables
    own = {name for name in given if name.endswith(("RANK", "RESTART_COUNT", "HOSTNAME"))}
    script = start.script
    return preloading.Request(
        script if start.is_module else os.path.realpath(os.path.join(start.folder, script)),
        start.is_module,
        os.path.abspath(start.folder),
        (start.environment or dict(os.environ)) | {name: given[name] for name in kept},
        frozenset({"TRAINYARD_DIR", *own}),
        settings.node(0),
        settings.wall_limit,
    )


def _pickle(function: Callable[[], object]) -> bytes:
    try:
        return pickling.dumps(function)
    except Exception as error:
        raise InvalidInput(
            f"for new interpreters, the function and its arguments must be picklable: {error}"
        ) from error


def _warn_of_untested_version() -> None:
    version = ".".join(torch.__version__.split(".")[:2])
    if version not in patches.TESTED_VERSIONS:
        tested = ", ".join(patches.TESTED_VERSIONS)
        message = f"trainyard is tested with PyTorch {tested}, and not with {torch.__version__}"
        warnings.warn(message, stacklevel=6)
