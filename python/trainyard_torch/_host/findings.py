"""The wording of what a search has found, and of a fault that was planned and never came."""

from collections.abc import Collection

from .. import _words as words
from .._errors import CheckFailed, Deadlock, Diverged, Error, InvalidInput
from .._native import Failure
from .._protocol import Call
from .._settings import Settings
from . import diagnosis

_OWN_FILES = (
    "If the program keeps files from one run to the next, have it write them to the folder in the "
    "variable TRAINYARD_DIR, which is new for each run and kept over a restart."
)
_UNSEEDED = (
    "The usual causes are a generator without a seed (call torch.manual_seed, random.seed and "
    "numpy.random.seed in each rank), the order of a set, and the wall clock."
)


def of_search(failure: Failure, settings: Settings) -> Error:
    """A failure that is no single run's."""
    if failure.disputed:
        return not_deterministic(_between_calls(*failure.disputed))
    if failure.difference:
        text = "in {}\n  in one run    {}\n  in the other  {}"
        return not_deterministic(text.format(*failure.difference))
    if failure.calls_without_crash is not None and settings.crash:
        made = words.count(failure.calls_without_crash, "call")
        return InvalidInput(
            f"{_keyword(*settings.crash)} never happened: rank {settings.crash[0]} made {made}. "
            + _OWN_FILES
        )
    if failure.unmet_outage is not None:
        return InvalidInput(
            f"no traffic met {settings.outages[failure.unmet_outage]}, so it was not tested. "
            "Simulated time passes only in calls, in sleeps, in kernels and in `spend`."
        )
    return diagnosis.in_librarys_words(failure)


def require_effect(settings: Settings, computing: Collection[int]) -> None:
    """`computing` has the ranks that have spent time or launched a kernel."""
    how = (
        "Only kernels on a simulated GPU take time by themselves. Declare other work with `spend`."
    )
    if idle := [rank for rank, _ in settings.stragglers if rank not in computing]:
        raise InvalidInput(
            f"a straggler has had no effect, as {words.ranks(set(idle))} took no time to compute. "
            + how
        )
    if settings.noise and not computing:
        raise InvalidInput(f"the noise has had no effect, as no rank took time to compute. {how}")


def of_check(cause: BaseException) -> Error:
    """The failure of a run whose check has raised."""
    if isinstance(cause, Error):
        return cause
    error = Error(f"the check failed: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error


def _keyword(rank: int, number: int, is_after: bool) -> str:
    return f'crash=({rank}, {number}, "after")' if is_after else f"crash=({rank}, {number})"


def not_deterministic(difference: str) -> Diverged:
    return Diverged(f"two runs with the same seed differ, first {difference}\n{_UNSEEDED}")


def _between_calls(one: tuple[int, Call | None], other: tuple[int, Call | None]) -> str:
    def tell(rank: int, call: Call | None) -> str:
        if call is None:
            return "there is no such call"
        return f"rank {rank} calls {words.call_in_full(call)}".replace("\n", "\n  ")

    if one[1] and other[1] and (one[1].name, one[1].site) == (other[1].name, other[1].site):
        return f"in data\n  with other values each time, {tell(*one)}"
    return f"in their calls\n  in one run, {tell(*one)}\n  in the other, {tell(*other)}"


def of_shortcuts(error: Error, settings: Settings) -> str:
    """What the run has left out, as that may be the cause of its failure."""
    lines = []
    if settings.running and not isinstance(error, InvalidInput | CheckFailed):
        lines.append(
            f"Of {settings.size} ranks, {len(settings.running)} ran. The others are twins, which "
            "give other ranks' values to calls, and write to no file and no store. "
            "ranks_run (--ranks-run) lets more run."
        )
    if settings.steps and isinstance(error, Deadlock):
        lines.append(
            f"With steps (--steps), a rank returns when it begins step {settings.steps + 1}."
        )
    return "\n".join(lines)
