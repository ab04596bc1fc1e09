"""Imports a script's libraries once, before the fork of its ranks.

`leading.py` finds the imports with which the script starts. `trial.py` makes them, and notes the
packages whose import would not be the same in every rank. An import cannot be undone, so it is made
in a new process, which goes on to fork the ranks only if there is no such package. Otherwise
another process tries without those, and each rank imports them itself.
"""

import faulthandler
import os
import pickle
import select
import signal
import socket
import sys
from collections.abc import Sequence
from typing import NamedTuple

from ... import _collector
from ... import _syscalls as syscalls
from ..._reaping import reap
from ..._settings import Node
from ..gpu import devices
from . import leading, trial

# The second leaves out what the first has found, and the third whatever imports that.
_TRIALS = 3


class Request(NamedTuple):
    # A script's path, or the name of a module.
    script: str
    is_module: bool
    # The ranks' working folder.
    folder: str
    # All variables of the first rank, and the names of those that may differ between ranks or runs.
    environment: dict[str, str]
    own_variables: frozenset[str]
    node: Node
    wall_limit: float
    # These take the place of the script's imports.
    imports: Sequence[leading.Import] = ()


_effects = trial.Effects()


def load(request: Request, caller: socket.socket, scratch: str) -> bool:
    """Says whether this process is to fork the ranks. If not, a child has done so and ended."""
    for _ in range(_TRIALS):
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            os.close(reader)
            _try(request, scratch, writer)
            return True
        os.close(writer)
        retry = _await_verdict(reader, caller, request)
        if retry:
            os.kill(child, signal.SIGKILL)
        reap(child)
        if not retry or not retry.imports:
            return retry is not None
        request = retry
    return True


def _try(request: Request, scratch: str, writer: int) -> None:
    """Returns only if this process is fit to fork the ranks."""
    global _effects
    is_fit = False
    try:
        syscalls.die_with_parent()
        faulthandler.disable()
        with open(writer, "wb") as verdict, _collector.freezing():
            _effects, retry = trial.run(request, scratch)
            verdict.write(pickle.dumps(retry))
        is_fit = retry is None
    finally:
        if not is_fit:
            os._exit(0)


def _await_verdict(reader: int, caller: socket.socket, request: Request) -> Request | None:
    """What to try next, or None if the child has succeeded.

    If the child hangs or dies, all is left to the ranks, whose failure has a diagnosis.
    """
    with open(reader, "rb") as verdict:
        poll = select.poll()
        poll.register(verdict, select.POLLIN)
        poll.register(caller, select.POLLRDHUP)
        is_ready = reader in dict(poll.poll(1000 * min(request.wall_limit, 3600)))
        pickled = verdict.read() if is_ready else b""
    return pickle.loads(pickled) if pickled else request._replace(imports=())


def catch_up() -> None:
    """Does in a rank, once, what the imports have done outside their modules."""
    global _effects
    effects, _effects = _effects, trial.Effects()
    os.environ.update(effects.variables)
    devices.adopt_driver()
    for stream, printed in zip((sys.stdout, sys.stderr), effects.printed, strict=True):
        if printed:
            stream.write(printed)
