"""Ends the ranks that are left when one has failed, as torchrun does: SIGTERM, and then SIGKILL."""

import contextlib
import time

from .._errors import Error
from .._protocol import TIMER_VERBS, Resume, StoreRequest, Survived, Terminate, Turn
from .._settings import Settings
from .rank_process import RankProcess
from .stores import Stores


def terminate(
    process: RankProcess, last_turn: Turn, stores: Stores, now: float, settings: Settings
) -> None:
    """Lets a rank run on from SIGTERM until it ends, waits for another rank, or runs out of time.

    The simulator is done with it, so its sleeps and `spend`s are answered here.
    """
    if not settings.shutdown_timeout:
        return
    end = now + settings.shutdown_timeout
    deadline = time.monotonic() + min(settings.shutdown_timeout, settings.wall_limit)
    turn = last_turn
    process.send(Terminate())
    with contextlib.suppress(EOFError, TimeoutError, Error):
        while time.monotonic() < deadline:
            message = process.receive(deadline)
            if isinstance(message, StoreRequest):
                process.send(stores.serve(message))
                continue
            if isinstance(message, Survived):
                turn = last_turn
            elif isinstance(message, Turn):
                turn = with_calls_of(turn, message)
            else:
                return
            timers = [
                (call.seconds, call.id)
                for call in turn.calls
                if call.id in turn.awaited and call.verb in (*TIMER_VERBS, "spend")
            ]
            if not turn.awaited:
                process.send(Resume(now))
            elif timers and now + min(timers)[0] <= end:
                seconds, timer = min(timers)
                now += seconds
                process.send(Resume(now, [(timer, None, 0)]))
            else:
                return


def with_calls_of(before: Turn | None, turn: Turn) -> Turn:
    """Where a crash is planned, a rank makes a call in one turn and waits for it in the next."""
    return turn._replace(calls=before.calls) if before and not turn.calls else turn
