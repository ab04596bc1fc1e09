"""Reads what ranks print, and passes it on."""

import collections
import os
import re
import sys
from collections.abc import Callable

_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")
# A longer line is passed on in pieces.
_MOST_BYTES = 1 << 20
# Of a run that is shown only if it fails, only so many of the last lines are kept.
_MOST_HELD_LINES = 10_000


class Printer:
    """Prints at once, or holds the lines back until `release`."""

    def __init__(self, holds_back: bool) -> None:
        self._held = collections.deque[tuple[str, str]](maxlen=_MOST_HELD_LINES)
        self._holds_back = holds_back
        self.run_has_failed = False

    def print(self, stream: str, text: str) -> None:
        if self._holds_back:
            self._held.append((stream, text))
        # pytest and notebooks replace the streams, so they are looked up each time.
        elif file := getattr(sys, stream):
            encoding = getattr(file, "encoding", None) or "utf-8"
            file.write(text.encode(encoding, "backslashreplace").decode(encoding))
            file.flush()

    def release(self) -> None:
        self._holds_back = False
        while self._held:
            self.print(*self._held.popleft())


class Pipe:
    """One rank's `stdout` or `stderr`. `show` gets each line."""

    def __init__(self, show: Callable[[str], None] | None) -> None:
        self.descriptor, self.far_end = os.pipe()
        os.set_blocking(self.descriptor, False)
        self.last_lines = collections.deque[str](maxlen=100)
        self._show = show
        self._unfinished_line = b""

    def pass_on(self) -> bool:
        """Passes on what has come. Says whether more can."""
        try:
            data = os.read(self.descriptor, _MOST_BYTES)
        except BlockingIOError:
            return True
        text = self._unfinished_line + data
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        for line in _LINE.findall(text, 0, end):
            self._print(line)
        self._unfinished_line = text[end:]
        if not data or len(self._unfinished_line) > _MOST_BYTES:
            self.end_line()
        return bool(data)

    def end_line(self) -> None:
        if line := self._unfinished_line:
            self._unfinished_line = b""
            self._print(line + b"\n")

    def _print(self, line: bytes) -> None:
        text = line.decode(errors="backslashreplace")
        if text != "\r":
            self.last_lines.append(text)
        if self._show:
            self._show(text)
