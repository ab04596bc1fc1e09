"""What a rank knows of the node that it runs on, and how it fails a named check."""

from .. import _checks, _frames, _words
from .._errors import CheckFailed
from .._frames import Frame
from .._settings import Node
from . import scheduler

_current: Node | None = None
# The checks that have had something to check in this rank.
checked: set[str] = set()


def enter(node: Node) -> None:
    global _current
    _current = node


def current() -> Node:
    if _current is None:
        raise RuntimeError("this process is not a rank of a simulated cluster")
    return _current


def is_dry() -> bool:
    return _current is not None and _current.is_dry


def is_checking(check: str) -> bool:
    return check not in current().allow


def fail_check(
    check: str, what: str, frames: tuple[Frame, ...] | None = None, then: str = ""
) -> None:
    """Ends the run, or returns if the check is allowed. `what` goes on from "rank 3 ".

    A real cluster would raise nothing here, so the program gets no exception that it could catch.
    `frames` is the guilty place, if the rank is no longer there. `then` follows that place.
    """
    rank = scheduler.current()
    place = _words.indented_place(frames or _frames.here().frames)
    try:
        message = f"rank {rank.rank} {what}{place}\n{then}".rstrip()
        _checks.fail(check, message, current().allow)
    except CheckFailed as error:
        if not rank.is_own_process():
            raise
        scheduler.flush_output()
        # The host never answers this.
        rank.ask(error)
