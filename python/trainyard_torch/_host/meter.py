"""Shows a search's progress on a terminal, in one line that is then wiped."""

import sys
import threading

_WIPE = "\x1b[K"


class Meter:
    def __init__(self, method: str) -> None:
        self._method = method.replace("_", "-")
        self._is_shown = method != "run" and sys.stderr is not None and sys.stderr.isatty()
        self._lock = threading.Lock()
        self._runs = 0
        # How many runs it expects so far.
        self.planned = 0

    def note_run(self) -> None:
        with self._lock:
            self._runs += 1
            planned = f" of {self.planned}" if self._runs <= self.planned else ""
            self._show(f"{self._method}: run {self._runs}{planned}")

    def wipe(self) -> None:
        self._show("")

    def _show(self, text: str) -> None:
        # The first run's own output shows that it is getting on.
        if self._is_shown and self._runs > 1:
            print(f"{text}{_WIPE}", end="\r", file=sys.stderr, flush=True)
