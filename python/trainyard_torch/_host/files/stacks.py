"""The Python lines from which a rank's threads have touched files.

A thread that is blocked in a system call cannot be asked. It gets a signal, for which
`faulthandler` appends its stack to a file as soon as the call returns.
"""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from ..._frames import Frame, most_telling
from ..._protocol import DUMP_STACK
from ..rank_process import parse_stacks
from .supervisor import Request

# It gives the frames, once the thread has gone on.
Lines = Callable[[], tuple[Frame, ...]]


class Stacks:
    def __init__(self, path: str) -> None:
        self.path = path
        self._starts: list[int] = []
        self._text: bytes | None = None

    def __len__(self) -> int:
        return len(self._starts)

    def take(self, request: Request) -> Lines:
        index = len(self._starts)
        self._starts.append(os.path.getsize(self.path))
        request.signal(DUMP_STACK)
        return lambda: self._frames(index)

    def close(self) -> None:
        self._text = b""
        with contextlib.suppress(FileNotFoundError):
            self._text = Path(self.path).read_bytes()
            os.unlink(self.path)

    def _frames(self, index: int) -> tuple[Frame, ...]:
        """A thread that runs no Python has written nothing."""
        text = Path(self.path).read_bytes() if self._text is None else self._text
        start, end = [*self._starts[index : index + 2], len(text)][:2]
        stacks = parse_stacks(text[start:end].decode("ascii", "ignore"))
        return most_telling(stacks[0]) if stacks else ()
