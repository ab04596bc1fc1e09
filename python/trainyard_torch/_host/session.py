"""One use of a cluster: a run or a search of the library's, and the fork server that serves it."""

import concurrent.futures
import contextlib
import queue
import random
import shutil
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
from .._native import Failure, Simulator, SimulatorError
from .._protocol import Call
from .._rank import patches
from .._rank.main import Program
from .._results import RankStats, Run
from .._settings import Settings
from . import findings, pickling
from .attempt import Output, Plan
from .checks import Tested
from .fork_server import ForkServer, Fresh
from .job import Job, RunFailed
from .output import Printer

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
        self._returns: dict[int, int] = {}
        self._is_interrupted = False
        # What the simulator's thread wants done on the caller's. None says that it has ended.
        self._errands = queue.SimpleQueue[Callable[[], None] | None]()
        self._first_printer = Printer(holds_back=repeats)
        # The printer of the last run whose output was not what was expected.
        self._differing: Printer | None = None

    def __enter__(self) -> "Session":
        with contextlib.ExitStack() as exits:
            self._folder = tempfile.mkdtemp(prefix="trainyard-")
            exits.callback(shutil.rmtree, self._folder, ignore_errors=True)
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
            return [Program(self._function, settings.fake_cuda)]
        file = Path(self._folder, "function")
        file.write_bytes(_pickle(self._function))
        draw = random.Random(settings.seed)
        seeds = [draw.randrange(1, 2**32) for _ in range(self._hash_seeds)]
        return [Fresh(seed, settings.fake_cuda, str(file)) for seed in seeds]

    def run(self, simulator: Simulator) -> Run[Any]:
        return _result(self.simulate(simulator.run), self._settings.allow)

    def explore(
        self, simulator: Simulator, schedules: int, check: Callable[[Run[Any]], object] | None
    ) -> int:
        def judge(totals: "Totals") -> None:
            try:
                if check:
                    check(_result(totals, self._settings.allow))
            except BaseException as cause:
                printer = totals[0][0].printer
                printer.run_has_failed = True
                raise RunFailed(findings.of_check(cause), printer) from None

        return self.simulate(lambda session: simulator.explore(session, schedules, judge))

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
        if self._is_interrupted:
            raise KeyboardInterrupt
        plan = Plan(
            self._settings,
            self._servers,
            self._method,
            salt=int(is_twin),
            folder=tempfile.mkdtemp(prefix="run-", dir=self._folder),
            printer=self._first_printer if is_first else Printer(holds_back=True),
            tested=Tested(),
            coverage=self._coverage,
            returns=self._returns,
            on_callers_thread=self._on_callers_thread,
        )
        return Job(plan)

    def difference(self, expected: Output, found: Output) -> comparison.Difference | None:
        difference = comparison.between_outputs(expected.value, found.value)
        if difference:
            self._differing = found.printer
        return difference

    def fingerprint(self, rank: int, call: Call, digest: int) -> tuple[int, int] | None:
        return comparison.fingerprint(rank, call, digest)

    def _raise(self, failure: Failure) -> NoReturn:
        """Shows what the ranks printed in the run that is to blame, and raises its exception."""
        error = failure.cause or findings.of_search(failure, self._method, self._settings)
        printer = self._differing if failure.difference else None
        if isinstance(error, RunFailed):
            printer = error.printer
            error = error.error
        # If the first run has failed, shrinking has only repeated what it has printed.
        if printer and not self._first_printer.run_has_failed:
            printer.release()
        if isinstance(error, Error):
            error = findings.with_circumstances(error, failure, self._returns)
        raise error from error.__cause__


def _result(totals: "Totals", allowed: frozenset[str]) -> Run[Any]:
    outputs, elapsed, ranks, restarts = totals
    values = [output.value for output in outputs]
    tested = outputs[0].tested
    return Run(
        values,
        elapsed,
        [RankStats(*rank) for rank in ranks],
        restarts,
        tested.steps,
        tested.collectives,
        tested.messages,
        tuple(sorted(tested.backends)),
        tuple(name for name in _checks.NAMES if name in tested.checked - allowed),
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
        warnings.warn(message, stacklevel=5)
