"""Puts the ranks before each line that they print, and folds lines that many print alike."""

import collections
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from .. import _words as words
from .output import Printer

# The lines of a cluster up to this size are passed on at once.
_MOST_UNFOLDED_RANKS = 4
# The real seconds for which a line is held back, if it has not been shown for another rank.
_MOST_DELAY = 5.0
_MOST_HELD = 10_000

# A stream's name, and a text.
Line = tuple[str, str]


@dataclass(eq=False)
class _Held:
    line: Line
    # The number of the round of turns in which it was first printed.
    round: int
    # When it has to be shown at the latest, in real time.
    due: float
    ranks: list[int] = field(default_factory=list)
    # The same line once more, from a rank that has printed it twice.
    again: "_Held | None" = None


class Lines:
    """Ranks run one at a time, so a line is held until all have had a turn to print it too."""

    def __init__(self, ranks: Sequence[int], printer: Printer) -> None:
        self._size = len(ranks)
        self._printer = printer
        self._held = collections.deque[_Held]()
        self._oldest: dict[Line, _Held] = {}
        self._last_of_rank: dict[tuple[int, Line], _Held] = {}
        self._shown: set[Line] = set()
        self._round = 0
        self._living = set(ranks)
        self._without_turn = set(self._living)

    def print(self, rank: int, stream: str, text: str) -> None:
        if self._size <= _MOST_UNFOLDED_RANKS:
            return self._show([rank], stream, text)
        line = stream, text
        before = self._last_of_rank.get((rank, line))
        held = before.again if before else self._oldest.get(line)
        if held is None:
            due = math.inf if line in self._shown else time.monotonic() + _MOST_DELAY
            self._held.append(held := _Held(line, self._round, due))
            self._oldest.setdefault(line, held)
            if before:
                before.again = held
        held.ranks.append(rank)
        self._last_of_rank[rank, line] = held
        if len(self._held) > _MOST_HELD:
            self._release_oldest()

    def end_turn(self, rank: int, is_last: bool) -> None:
        if is_last:
            self._living.discard(rank)
        self._without_turn.discard(rank)
        if not self._without_turn:
            self._round += 1
            self._without_turn = set(self._living)
            while self._held and self._held[0].round < self._round - 1:
                self._release_oldest()

    def release_if_due(self) -> None:
        due = next((held.due for held in self._held if held.due < math.inf), math.inf)
        if time.monotonic() > due:
            self._shown = {held.line for held in self._held}
            self.release_all()

    def release_all(self) -> None:
        while self._held:
            self._release_oldest()

    def _release_oldest(self) -> None:
        held = self._held.popleft()
        del self._oldest[held.line]
        if held.again:
            self._oldest[held.line] = held.again
        for rank in held.ranks:
            if self._last_of_rank[rank, held.line] is held:
                del self._last_of_rank[rank, held.line]
        self._show(held.ranks, *held.line)

    def _show(self, ranks: list[int], stream: str, text: str) -> None:
        self._printer.print(stream, text if text == "\r" else f"[{words.ranks(ranks)}] {text}")
