"""The states in which a crash can leave a run's files, and which of them need a restart."""

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .history import Change
from .looks import Looks


class State(NamedTuple):
    """The files after so many changes.

    If the last one's rank is ahead, the other ranks have made only those that it has waited for.
    """

    changes: int
    is_ahead: bool = False

    @property
    def name(self) -> str:
        return f"{self.changes}{'a' * self.is_ahead}"


class States:
    def __init__(self, changes: Sequence[Change]) -> None:
        self._changes = changes
        # What the restart from each state has looked at, and what all have.
        self._tried: dict[State, Looks] = {}
        self._looks = Looks()
        # For each state that has been passed over, one that has been tried and looks the same.
        self.alike: dict[State, State] = {}

    def note_restart(self, state: State, looks: Looks) -> None:
        self._tried[state] = looks
        self._looks.update(looks)

    def changes_of(self, state: State, among: Iterable[int]) -> list[Change]:
        changes = [self._changes[index] for index in among if index < state.changes]
        last = self._changes[state.changes - 1] if state.is_ahead else None
        return [change for change in changes if not last or change.is_before(last)]

    def untried(self) -> list[State]:
        """Those that look new to what restarts have looked at so far, and to the restart before."""
        views: dict[str, object] = {}
        noticed = []
        for index, change in enumerate(self._changes):
            seen = {
                p: self._looks.view(p, e)
                for p, e in change.entries.items()
                if self._looks.notices(p)
            }
            if any(views.get(path, ()) != view for path, view in seen.items()):
                views.update(seen)
                noticed.append(index)

        def picture(state: State, looks: Looks = self._looks) -> object:
            return looks.picture(self.changes_of(state, noticed))

        pictures = {picture(state): state for state in self._tried}
        candidates = [State(index + 1) for index in noticed] + self._ahead(noticed)
        untried = []
        self.alike.clear()
        for state in [state for state in candidates if state not in self._tried]:
            before = self.before(state, self._tried)
            looks = self._tried[before]
            if picture(state, looks) == picture(before, looks):
                self.alike[state] = before
            elif (first := pictures.setdefault(picture(state), state)) == state:
                untried.append(state)
            elif first in self._tried:
                self.alike[state] = first
        return untried

    def _ahead(self, indexes: Sequence[int]) -> list[State]:
        """Each checkpoint has the same order between ranks, so a line's first two steps will do."""
        steps_of_line = collections.defaultdict[object, set[int]](set)
        states = []
        for index in indexes:
            change = self._changes[index]
            steps = steps_of_line[change.lines()]
            steps.add(change.time.steps)
            if len(steps) <= 2:
                states.append(State(index + 1, is_ahead=True))
        return states

    def before(self, state: State, among: Iterable[State]) -> State:
        """The latest of the run's own states from which this one follows."""
        limit = state.changes
        if state.is_ahead:
            last = self._changes[limit - 1]
            limit = next((i for i in range(limit) if not self._changes[i].is_before(last)), limit)
        earlier = [each for each in among if not each.is_ahead and each.changes <= limit]
        return max((each for each in earlier if each != state), default=State(0))
