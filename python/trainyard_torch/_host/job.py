"""One run of the program, which has an attempt for each start of its ranks."""

import contextlib

from .._errors import Error, RankFailed
from .._native import Failure
from . import diagnosis
from .attempt import Attempt
from .output import Printer
from .plan import Plan


class RunFailed(Exception):
    """Carries a run's exception through a search, which may yet blame another run."""

    def __init__(self, error: BaseException, printer: Printer) -> None:
        super().__init__(error)
        self.error = error
        self.printer = printer


class Job:
    def __init__(self, plan: Plan, owns_disk: bool) -> None:
        self._plan = plan
        self._owns_disk = owns_disk
        self._attempt: Attempt | None = None

    def attempt(self, restarts: int) -> Attempt:
        """The attempt that follows so many restarts. What is left of the one before is killed."""
        if self._attempt is None or self._attempt.restarts != restarts:
            failure = self._attempt.failure if self._attempt else ""
            self._end_attempt(has_survivors=True)
            if failure:
                self._plan.trial.printer.print("stderr", f"{failure}\nAll ranks start again.\n")
            self._attempt = Attempt(self._plan, restarts)
        return self._attempt

    def fail(self, failure: Failure) -> RunFailed:
        """Closes the job, and puts its failure into PyTorch's terms."""
        scene = self._attempt.scene if self._attempt else diagnosis.Scene({}, {})
        restarts = self._attempt.restarts if self._attempt else 0
        self.close(has_survivors=isinstance(failure.cause, RankFailed))
        error = diagnosis.of_run(failure, scene, restarts, self._plan.settings)
        if isinstance(error, Error):
            error.__traceback__ = None
        self._plan.trial.printer.run_has_failed = True
        return RunFailed(error, self._plan.trial.printer)

    def close(self, has_survivors: bool = False) -> None:
        try:
            self._end_attempt(has_survivors)
        finally:
            if self._owns_disk:
                self._plan.trial.disk.close()

    def _end_attempt(self, has_survivors: bool) -> None:
        attempt = self._attempt
        self._attempt = None
        if attempt:
            with contextlib.closing(attempt):
                if has_survivors:
                    attempt.terminate_survivors()
