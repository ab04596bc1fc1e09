"""The searches that compare runs: `check_determinism` and `crash_everywhere`."""

from typing import Any

from . import _comparison as comparison
from . import _words as words
from ._errors import Diverged, Error, InvalidInput
from ._host.job import Plan
from ._host.session import Session
from ._native import Simulator
from ._results import Run

# pytest leaves this file out of its tracebacks.
__tracebackhide__ = True

_OWN_FILES = (
    "If the program keeps files from one run to the next, have it write them to the folder in the "
    "variable TRAINYARD_DIR, which is new for each run and kept over a restart."
)


def check_determinism(session: Session, simulator: Simulator) -> None:
    first = session.run(simulator, Plan(keeps_journal=True))
    journal = session.jobs[-1].journal
    second = session.run(simulator, Plan(salt=1, keeps_journal=True, is_quiet=True))
    difference = comparison.in_calls(journal, session.jobs[-1].journal)
    if not difference and (found := comparison.in_outputs(first.outputs, second.outputs)):
        difference = "in {}\n  in one run    {}\n  in the other  {}".format(*found)
    if difference:
        raise Diverged(
            f"two runs with the same seed differ, first {difference}\n"
            "The usual causes are a generator without a seed (call torch.manual_seed, random.seed "
            "and numpy.random.seed in each rank), the order of a set, and the wall clock."
        )


def crash_everywhere(session: Session, simulator: Simulator) -> int:
    """Gives the number of crashes that were tried."""
    expected = session.run(simulator, Plan())
    calls = _calls(session)
    again = session.run(simulator, Plan(is_quiet=True))
    found = comparison.in_outputs(expected.outputs, again.outputs)
    if found or calls != _calls(session):
        what = (
            "{}\n  in one run    {}\n  in the other  {}".format(*found) if found else "their calls"
        )
        raise Diverged(
            f"even without a crash, two runs differ in {what}\n{_OWN_FILES} "
            "Otherwise, check_determinism finds the cause."
        )
    # Earlier crashes come first, on every rank.
    crashes = sorted((call, rank) for rank, count in enumerate(calls) for call in range(count))
    for call, rank in crashes:
        try:
            _compare(expected, run_with_crash(session, simulator, (rank, call), is_quiet=True))
        except Error as error:
            crashed = session.jobs[0].crashed
            if crashed is None:
                raise
            session.jobs[-1].printer.release()
            place = words.call_in_full(crashed.before) if crashed.before else "it returns"
            raise error._surround(
                f"the program passes without a crash, but not when the job restarts after rank "
                f"{rank} has crashed before {place}",
                "Look for state that outlasts a step and is not in the checkpoint (an optimizer's, "
                "a scheduler's, a counter, a random generator), and for files of different steps.\n"
                f"To run it again with this crash, give the cluster crash=({rank}, {call}).",
            ) from None
    return len(crashes)


def run_with_crash(
    session: Session, simulator: Simulator, crash: tuple[int, int], is_quiet: bool = False
) -> Run[Any]:
    run = session.run(simulator, Plan(crash=crash, is_quiet=is_quiet))
    if not any(job.crashed for job in session.jobs):
        rank, _ = crash
        made = words.count(_calls(session)[rank] - 1, "call")
        raise InvalidInput(f"crash={crash} never happened: rank {rank} made {made}. {_OWN_FILES}")
    return run


def _calls(session: Session) -> list[int]:
    """How many calls each rank made in the last job, with its return."""
    return [returned.calls for _, returned in sorted(session.jobs[-1].returned.items())]


def _compare(expected: Run[Any], found: Run[Any]) -> None:
    if difference := comparison.in_outputs(expected.outputs, found.outputs):
        raise Diverged(
            "the crash changes {}\n  without it  {}\n  with it     {}".format(*difference)
        )
