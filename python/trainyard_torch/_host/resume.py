"""Compares the steps of a restart with those of the run without a crash."""

from collections.abc import Sequence
from typing import NamedTuple

from .. import _checks
from .. import _words as words
from .._errors import CheckFailed, Diverged, Error
from .._protocol import Update
from .trial import Steps

Step = Sequence[Update]

_FIXES = {
    "weights": "Save and load all weights, on all ranks, from files of one step.",
    "optimizer state": "Save the optimizer's state_dict() with the weights, and load it.",
    "learning rate": "Save and load the scheduler's state_dict(), or work it out from the step.",
    "generator": "Save and load each rank's own state of it, or seed it by step and rank.",
    "data": (
        "Save the epoch and the place in it, and go on from there. If gradients are accumulated, "
        "save only just after a step."
    ),
    "gradients": (
        "Look for other state that outlasts a step: a loss scale, a buffer, a generator of your "
        "own, or gradients that were being accumulated."
    ),
    "new weights": "Look for settings of the optimizer that change, such as its momentum.",
}


class InexactResume(CheckFailed, Diverged):
    """It is the failure of a check, and a difference between two runs."""


class Difference(NamedTuple):
    step: int
    rank: int
    # A key of `_FIXES`, and the same with details.
    kind: str
    what: str
    update: Update

    def __str__(self) -> str:
        place = words.indented_place(self.update.frames)
        return f"step {self.step} is the first to differ, on rank {self.rank}: {self.what}{place}"


class Judge:
    """`fresh` has the steps of a restart that found no files, which has other unseeded values."""

    def __init__(self, reference: Steps, is_exact: bool) -> None:
        self._reference = reference
        self._is_exact = is_exact
        self.fresh: Steps = {}

    def resumed_from(self, restart: Steps, steps_done: int, has_read: bool) -> int:
        """The steps that a restart has kept. It raises if that has gone wrong.

        `steps_done` is how far the run had got when it crashed, and `has_read` whether the restart
        has read any file of that run's.
        """
        rank = min(self._reference)
        expected, found = self._reference[rank], restart.get(rank, [])
        if not found:
            if steps_done < len(expected):
                raise Diverged(
                    f"the restart makes no step, though only {steps_done} of {len(expected)} had "
                    f"been made{words.indented_place(expected[steps_done][0].frames)}"
                )
            return len(expected)
        # Some libraries make a step to set themselves up, before they load anything.
        unloaded = max(_alike(found, each.get(rank, [])) for each in (self._reference, self.fresh))
        kept = _place_of(found[unloaded:], expected) if has_read else None
        is_fresh = kept is None and (unloaded > 0 or not has_read)
        if (is_fresh or kept == 0) and has_read and len(found) < len(expected):
            raise Diverged(
                f"the restart begins with the starting weights, but makes only {len(found)} of "
                f"{len(expected)} steps{words.indented_place(found[0][0].frames)}\n"
                + _FIXES["weights"]
            )
        if is_fresh:
            return 0
        if kept is None:
            raise Diverged(
                f"the restart's first step has weights that rank {rank} never had without the crash"
                f"{words.indented_place(found[0][0].frames)}\n{_FIXES['weights']}"
            )
        pairs = {
            rank: (steps[kept:], restart.get(rank, [])[unloaded:])
            for rank, steps in self._reference.items()
        }
        self._compare(pairs, kept)
        return kept

    def _compare(
        self, pairs: dict[int, tuple[list[list[Update]], list[list[Update]]]], kept: int
    ) -> None:
        # A further step does no harm if it changes nothing, as when the learning rate ends at 0.
        if all(
            _result(found) in (_result(expected), _result(self._reference[rank]))
            for rank, (expected, found) in pairs.items()
        ):
            return
        resumes = f"the restart resumes after step {kept}, and ends with other parameters"
        difference = _first_difference(pairs, kept)
        if difference is None:
            expected, found = next(pair for pair in pairs.values() if len(pair[0]) != len(pair[1]))
            made = f"it makes {words.count(len(found), 'more step')}, and not {len(expected)}"
            place = words.indented_place((found or expected)[0][0].frames)
            message = (
                f"{resumes}: {made}{place}\nSave the number of the next step, and go on from it."
                " A GradScaler skips steps, so save and load its state_dict() too."
            )
        else:
            message = f"{resumes}\n{difference}\n{_FIXES[difference.kind]}"
            if difference.step == kept + 1 and difference.kind in ("weights", "optimizer state"):
                raise Diverged(message)
        if self._is_exact:
            raise inexact(message)


def inexact(message: str) -> Error:
    return InexactResume(str(_checks.failure("inexact-resume", message)), "inexact-resume")


def between_runs(one: Steps, other: Steps) -> Difference | None:
    """For two runs from the start."""
    return _first_difference({rank: (steps, other.get(rank, [])) for rank, steps in one.items()}, 0)


def _start(step: Step) -> tuple[list[int], list[int]]:
    return [each.weights for each in step], [each.optimizer_state for each in step]


def _result(steps: Sequence[Step]) -> list[int]:
    return [update.new_weights for step in steps[-1:] for update in step]


def _alike(one: Sequence[Step], other: Sequence[Step]) -> int:
    """How many steps begin alike, from the first on."""
    pairs = zip(one, other, strict=False)
    differing = (index for index, (a, b) in enumerate(pairs) if _start(a) != _start(b))
    return next(differing, min(len(one), len(other)))


def _place_of(found: Sequence[Step], expected: Sequence[Step]) -> int | None:
    """Several steps may begin with the same weights, as when the learning rate starts at 0."""
    if not found:
        return None
    weights, state = _start(found[0])
    places = [index for index, step in enumerate(expected) if _start(step)[0][0] == weights[0]]

    def fit(index: int) -> tuple[bool, bool]:
        return _start(expected[index])[1] == state, index + len(found) == len(expected)

    is_at_the_end = weights[0] == expected[-1][0].new_weights
    return max(places, key=fit, default=len(expected) if is_at_the_end else None)


def _first_difference(
    pairs: dict[int, tuple[list[list[Update]], list[list[Update]]]], kept: int
) -> Difference | None:
    """In one step, a rank's cause comes before what that does to the others' gradients."""
    differences = []
    for rank, (expected, found) in pairs.items():
        for step, updates in enumerate(zip(expected, found, strict=False), kept + 1):
            if any(parts := [_part(*pair) for pair in zip(*updates, strict=False)]):
                index, (kind, what) = next((i, part) for i, part in enumerate(parts) if part)
                order = step, index, list(_FIXES).index(kind), rank
                differences.append((order, Difference(step, rank, kind, what, updates[1][index])))
                break
    return min(differences)[1] if differences else None


def _part(one: Update, other: Update) -> tuple[str, str] | None:
    """The first thing that differs, if the update's result or its start does."""
    if one.weights != other.weights:
        return "weights", "it begins with other weights"
    if one.optimizer_state != other.optimizer_state:
        return "optimizer state", "it begins with another optimizer state"
    if one.learning_rates != other.learning_rates:
        rates = [words.shortened(", ".join(map(repr, u.learning_rates))) for u in (other, one)]
        return "learning rate", "the learning rate is {}, and not {}".format(*rates)
    if (one.data, one.gradients, one.new_weights) == (
        other.data,
        other.gradients,
        other.new_weights,
    ):
        return None
    # Any of them may be the cause: a loader draws from the CPU's, and dropout from the GPU's.
    names = [n for n in sorted(one.used_generators) if one.generators[n] != other.generators.get(n)]
    if names:
        others = "".join(f", as is that of {name}" for name in names[1:])
        drawn = ", and the model gets other data" * (one.data != other.data)
        return "generator", f"the generator of {names[0]} is in another state{others}{drawn}"
    if one.data != other.data:
        return "data", "the model gets other data"
    if one.gradients != other.gradients:
        return (
            "gradients",
            "the gradients differ, though all that they are known to come from is alike",
        )
    return "new weights", "the optimizer makes other weights of the same gradients"
