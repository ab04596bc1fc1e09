"""What a rank knows of the node that it runs on, and how it fails a named check."""

from .. import _checks, _frames, _words
from .._errors import CheckFailed
from .._protocol import Frame
from .._settings import Node
from . import scheduler

_current: Node | None = None


def enter(node: Node) -> None:
    global _current
    _current = node


def current() -> Node:
    if _current is None:
        raise RuntimeError("this process is not a rank of a simulated cluster")
    return _current


def fail_check(check: str, what: str, frames: tuple[Frame, ...] | None = None) -> None:
    """Ends the run, or returns if the check is allowed. `what` goes on from "rank 3 ".

    A real cluster would raise nothing here, so the program gets no exception that it could catch.
    `frames` is the guilty place, if the rank is no longer there.
    """
    rank = scheduler.current()
    place = _words.place(frames or _frames.here().frames).replace("\n", "\n  ")
    try:
        _checks.fail(check, f"rank {rank.rank} {what}{place}", current().allow)
    except CheckFailed as error:
        if not rank.is_own_process():
            raise
        scheduler.flush_output()
        # The host never answers this.
        rank.ask(error)
