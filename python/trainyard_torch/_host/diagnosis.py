"""The wording of a failed job, in PyTorch's terms."""

import collections
import itertools
import signal
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from .. import _words as words
from .._errors import Deadlock, Error, InvalidInput, Mismatch, RankFailed, TimeLimit
from .._frames import Frame, Owner, most_telling, owner
from .._native import Failure, RankStatus
from .._observations import Progress
from .._protocol import Call, Deadline, Raised, Wait
from .._settings import Settings
from . import advice
from .checks import order
from .watchdog import EndlessPolling, EndlessSleeping, EndlessWaiting

# What the threads of each rank wait for. The simulator knows only which calls are unfinished.
Waits = Mapping[int, Sequence[Wait]]


class Scene(NamedTuple):
    """What the ranks said of themselves when they last handed over."""

    waits: Waits
    progress: Mapping[int, Progress]


def of_run(failure: Failure, scene: Scene, restarts: int, settings: Settings) -> BaseException:
    whereabouts = _whereabouts(failure.ranks, scene)
    if isinstance(failure.cause, EndlessSleeping):
        return TimeLimit(
            f"for {settings.wall_limit:g} s of real time, ranks have only slept or waited"
            f"{whereabouts}\n{advice.SLEEPING}"
        )
    if isinstance(failure.cause, EndlessPolling):
        what = "deadlock: ranks keep polling for what no rank is going to do"
        return Deadlock(f"{what}{whereabouts}\n{_fix(failure.ranks, scene)}")
    if isinstance(failure.cause, EndlessWaiting):
        what = (
            f"deadlock: no rank can go on, and a timeout has passed at {words.time(failure.time)}"
        )
        return Deadlock(f"{what}{whereabouts}\n{_fix(failure.ranks, scene)}")
    if failure.cause:
        return failure.cause
    if failure.kind == "Deadlock":
        what = f"deadlock at {words.time(failure.time)}: no rank can go on"
        return Deadlock(f"{what}{whereabouts}\n{_fix(failure.ranks, scene)}")
    if failure.kind == "TimeLimit":
        text = failure.message.splitlines()[0] + whereabouts
        if restarts:
            text += f"\nThe limit is for all {restarts + 1} attempts together."
        return TimeLimit(text)
    if calls := {rank: call for rank, call in failure.disputed if call}:
        # Only for an opposite order does the library give several calls of one rank.
        is_order = len({rank for rank, _ in failure.disputed}) < len(failure.disputed)
        return order.of_reductions(failure.disputed) if is_order else _mismatch(calls, scene)
    return in_librarys_words(failure)


def in_librarys_words(failure: Failure) -> Error:
    message = failure.message.removesuffix(failure.schedule or "").rstrip()
    return InvalidInput(message) if failure.kind in ("InvalidInput", "Io") else Error(message)


def endless_computing(
    rank: int, stacks: Sequence[Sequence[Frame]], is_busy: bool, wall_limit: float
) -> TimeLimit:
    # `faulthandler` lists the main thread last.
    threads = [most_telling(stack) for stack in reversed(stacks)]
    shown = threads[:1] + [each for each in threads[1:] if owner(each[0].file) == Owner.USER]
    main = [
        frame for frame in (stacks[-1] if stacks else ()) if owner(frame.file) != Owner.TRAINYARD
    ]
    inside = words.place(main[:1], "in") if main[:1] != list(shown[0][:1] if shown else ()) else ""
    places = inside + "".join(map(words.place, shown[:4]))
    return TimeLimit(
        f"rank {rank} has run for {wall_limit:g} s of real time without waiting for another rank"
        + places.replace("\n", "\n  ")
        + f"\n{advice.for_wall_limit(main, is_busy)}"
    )


def _mismatch(calls: Mapping[int, Call], scene: Scene) -> Mismatch:
    first = next(iter(calls.values()))
    assert first.group and first.number is not None
    states = {rank: [("has", "have", "not got there yet")] for rank in first.group.present}
    states.update(_calls(calls, _Contrast(calls.values(), scene.progress)))
    what = words.group(first.group)
    if first.verb != "group":
        what = f"collective #{first.number} on {what}"
    fix = advice.for_mismatch(calls, scene.progress)
    return Mismatch(f"ranks disagree on {what}{words.listing(states)}\n{fix}")


def wrong_size(calls: Mapping[int, Call]) -> Mismatch:
    fix = "The receiver's tensor must have the dtype and the number of elements of the sender's."
    if len({call.layout for call in calls.values()}) > 1:
        fix = advice.LAYOUTS
    return Mismatch(f"what is sent is not what is expected{words.listing(_calls(calls))}\n{fix}")


def other_tags(calls: Mapping[int, Call]) -> str:
    return (
        f"a message has gone to a receive with another tag{words.listing(_calls(calls))}\n"
        "NCCL ignores tags, and pairs sends with receives by their order. Make them in the same "
        "order on both ranks."
    )


def timed_out(rank: int, deadline: Deadline, waits: Waits) -> str:
    """`waits` has the ranks that have started, as they were at the deadline."""
    contrast = _Contrast(call for own in waits.values() for wait in own for call in wait.calls)
    states = {
        other: [_activity(other, wait, wait.calls, contrast) for wait in own]
        or [("has", "have", "returned")]
        for other, own in waits.items()
    }
    return (
        f"Timed out waiting {round(deadline.timeout.seconds * 1000)}ms: at "
        f"{words.time(deadline.time)}, rank {rank} has not finished "
        f"{words.call_in_full(deadline.call)}\n"
        f"Meanwhile{words.listing(states)}\n"
        "Share the late rank's work among the ranks, or give the group or the store a longer "
        "timeout."
    )


def raised(rank: int, message: Raised) -> RankFailed:
    text = f"rank {rank} {message.summary}\n{message.traceback.rstrip()}"
    if "Autograd-and-Fork" in message.traceback:
        text += (
            "\nThe caller has used autograd with GPUs, real or fake. Set fresh_interpreters=True."
        )
    for call in message.unwaited[:1]:
        text += (
            f"\nIt had not waited for {words.call_in_full(call)}\n"
            "The result of an asynchronous call is in its tensors only after wait()."
        )
    return RankFailed(text + message.remarks, rank, message.traceback)


def died(
    rank: int, last_call: Call | None, status: int, stacks: Sequence[Sequence[Frame]], errors: str
) -> RankFailed:
    if status >= 0:
        text = f"rank {rank} exited with status {status} before it had returned"
    else:
        names = {number.value: number.name for number in signal.Signals}
        text = f"rank {rank} was killed by {names.get(-status, f'signal {-status}')}"
    if stacks:
        text += words.indented_place(most_telling(stacks[-1]))
    elif last_call:
        text += f"\nIts last call was {words.call_in_full(last_call)}"
    if lines := errors.splitlines()[-3:]:
        text += "\nIts last words were" + "".join(f"\n  {words.shortened(line)}" for line in lines)
    if status == -signal.SIGKILL:
        text += "\nThe system does that to a process when memory runs out."
    return RankFailed(text, rank)


class _Contrast:
    """Tells ranks apart by what their lines do not show: their steps, and where a library is."""

    def __init__(
        self, calls: Iterable[Call], progress: Mapping[int, Progress] | None = None
    ) -> None:
        steps = {rank: each.steps for rank, each in (progress or {}).items()}
        self._steps = steps if len(set(steps.values())) > 1 else {}
        # The ways through libraries, outermost frame first, from each line of the user's.
        self._ways = collections.defaultdict[tuple[str, int], set[tuple[Frame, ...]]](set)
        for call in calls:
            self._ways[call.site].add(call.origin.library[::-1])

    def steps(self, rank: int) -> str:
        return f", after {words.count(self._steps[rank], 'step')}" if rank in self._steps else ""

    def describe(self, rank: int, call: Call) -> str:
        text = words.call(call) + self.steps(rank)
        ways = self._ways[call.site]
        if len(ways) > 1:
            # Where the ways part, and where this one ends.
            columns = zip(*ways, strict=False)
            shared = len(list(itertools.takewhile(lambda each: len(set(each)) == 1, columns)))
            own = call.origin.library[::-1][shared:]
            for frame in dict.fromkeys(own[-1:] + own[:1]):
                text += words.place([frame], "in")
        return text + words.place(call.origin.frames)


def _calls(
    calls: Mapping[int, Call], contrast: _Contrast | None = None
) -> dict[int, list[tuple[str, str, str]]]:
    contrast = contrast or _Contrast(calls.values())
    return {
        rank: [("calls", "call", contrast.describe(rank, call))] for rank, call in calls.items()
    }


def _whereabouts(ranks: Sequence[RankStatus], scene: Scene) -> str:
    contrast = _Contrast((call for status in ranks for call in status.awaited), scene.progress)
    states = {}
    # Where there are twins, the binding makes two groups of its own at the start.
    own_collectives = 2 * (len(scene.progress) < len(ranks))
    for rank, status in _running(ranks, scene):
        if status.has_returned:
            steps = contrast.steps(rank).replace(", after", " and")
            made = words.count(status.collectives - own_collectives, "collective")
            states[rank] = [("has", "have", f"returned, after {made}{steps}")]
            continue
        waits = [(wait, _awaited(status, wait)) for wait in scene.waits.get(rank, ())]
        activities = [_activity(rank, wait, calls, contrast) for wait, calls in waits if calls]
        states[rank] = activities or [("is", "are", "not running")]
    return words.listing(states)


def _running(ranks: Sequence[RankStatus], scene: Scene) -> list[tuple[int, RankStatus]]:
    return [(rank, status) for rank, status in enumerate(ranks) if rank in scene.progress]


def _awaited(status: RankStatus, wait: Wait) -> list[Call]:
    unfinished = {call.id for call in status.awaited}
    return [call for call in wait.calls if call.id in unfinished]


def _activity(
    rank: int, wait: Wait, calls: Sequence[Call], contrast: _Contrast
) -> tuple[str, str, str]:
    call = wait.held or calls[0]
    text = contrast.describe(rank, call)
    if wait.origin.frames[:1] != call.origin.frames[:1]:
        text += words.place(wait.origin.frames[:1], "waiting at")
    if wait.held:
        text += f"\nbehind {words.call(calls[0])}{words.place(calls[0].origin.frames[:1])}"
    return ("waits in", "wait in", text)


def _fix(ranks: Sequence[RankStatus], scene: Scene) -> str:
    awaited = {
        rank: [call for wait in scene.waits.get(rank, ()) for call in _awaited(status, wait)]
        for rank, status in _running(ranks, scene)
    }
    return advice.for_deadlock(ranks, awaited, scene.progress)
