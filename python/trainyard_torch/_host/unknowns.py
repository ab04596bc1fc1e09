"""Tells, in a dry run, whether a call's result is made of values that are unknown."""

from .._native import Outcome
from .._protocol import Call, GroupInfo


class Unknowns:
    def __init__(self) -> None:
        # The collectives to which a member has given such values, and how many have not ended.
        self._open: dict[tuple[GroupInfo, int], int] = {}

    def note_start(self, call: Call) -> None:
        if call.is_unknown and call.group and call.number is not None:
            self._open.setdefault((call.group, call.number), len(call.group.present))

    def note_end(self, call: Call, outcome: Outcome) -> bool:
        if call.group is None or call.number is None or call.key:
            return any(source.is_unknown for source in outcome.sources)
        key = call.group, call.number
        if key not in self._open:
            return False
        self._open[key] -= 1
        if not self._open[key]:
            del self._open[key]
        return True
