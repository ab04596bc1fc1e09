"""The wording of a failed job, in PyTorch's terms."""

import signal
from collections.abc import Mapping, Sequence

from .. import _words as words
from .._errors import Deadlock, Error, InvalidInput, Mismatch, RankFailed, TimeLimit
from .._frames import Owner, most_telling, owner
from .._native import Failure, RankStatus
from .._protocol import IDLE_VERBS, Call, Frame, Raised, Wait
from .._settings import Settings
from .watchdog import EndlessPolling, EndlessSleeping

# What the threads of each rank wait for. The simulator knows only which calls are unfinished.
Waits = Mapping[int, Sequence[Wait]]

_UNEVEN = (
    "Every forward and backward pass of a distributed model is a meeting of all ranks, so all need "
    "the same number of batches. Use a DistributedSampler, or `with model.join():` round the loop. "
    "To run the model on one rank alone, call `model.module`."
)


def of_run(failure: Failure, waits: Waits, restarts: int, settings: Settings) -> BaseException:
    whereabouts = _whereabouts(failure.ranks, waits)
    if isinstance(failure.cause, EndlessSleeping):
        return TimeLimit(
            f"for {settings.wall_limit:g} s of real time, ranks have only slept or waited"
            f"{whereabouts}\n"
            "If they wait for something that takes longer, raise wall_limit (--wall-limit)."
        )
    if isinstance(failure.cause, EndlessPolling):
        what = "deadlock: ranks keep polling for what no rank is going to do"
        return Deadlock(f"{what}{whereabouts}\n{_fix(failure.ranks, waits)}")
    if failure.cause:
        return failure.cause
    if failure.kind == "Deadlock":
        what = f"deadlock at {words.time(failure.time)}: no rank can go on"
        return Deadlock(f"{what}{whereabouts}\n{_fix(failure.ranks, waits)}")
    if failure.kind == "TimeLimit":
        text = failure.message.splitlines()[0] + whereabouts
        if restarts:
            text += f"\nThe limit is for all {restarts + 1} attempts together."
        return TimeLimit(text)
    if calls := {rank: call for rank, call in failure.disputed if call}:
        return _mismatch(calls)
    return in_librarys_words(failure)


def in_librarys_words(failure: Failure) -> Error:
    message = failure.message.removesuffix(failure.schedule or "").rstrip()
    return InvalidInput(message) if failure.kind in ("InvalidInput", "Io") else Error(message)


def endless_computing(rank: int, stacks: Sequence[Sequence[Frame]], wall_limit: float) -> TimeLimit:
    # `faulthandler` lists the main thread last.
    threads = [most_telling(stack) for stack in reversed(stacks)]
    shown = threads[:1] + [each for each in threads[1:] if owner(each[0].file) == Owner.USER]
    places = "".join(map(words.place, shown[:4]))
    return TimeLimit(
        f"rank {rank} has run for {wall_limit:g} s of real time without waiting for another rank"
        + places.replace("\n", "\n  ")
        + "\nOnly one rank runs at a time, so a loop that waits for another rank's file needs a "
        "time.sleep, and a lock must not be held over a collective. If the work just takes this "
        "long, raise wall_limit (--wall-limit)."
    )


def _mismatch(calls: Mapping[int, Call]) -> Mismatch:
    first = next(iter(calls.values()))
    assert first.group and first.number is not None
    states = {rank: [("has", "have", "not got there yet")] for rank in first.group.members}
    states.update(_calls(calls))
    what = f"collective #{first.number} on {words.group(first.group)}"
    if first.verb == "group":
        what = f"{words.group(first.group)}"
        fix = (
            "Every rank must call new_group for every group, its own or not, in the same order, "
            "unless its members pass use_local_synchronization=True."
        )
    elif len({call.origin.is_in_pass for call in calls.values()}) > 1:
        fix = _UNEVEN
    elif len({call.title for call in calls.values()}) > 1:
        fix = (
            "Collectives are matched by their order: look for one that only some ranks make, as "
            "under `if rank == 0:`."
        )
    else:
        fix = "Every rank must give a collective the same dtype, number of elements, op and root."
    return Mismatch(f"ranks disagree on {what}{words.listing(states)}\n{fix}")


def wrong_size(calls: Mapping[int, Call]) -> Mismatch:
    fix = "The receiver's tensor must have the dtype and the number of elements of the sender's."
    return Mismatch(f"what is sent is not what is expected{words.listing(_calls(calls))}\n{fix}")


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
    return RankFailed(text, rank, message.traceback)


def died(
    rank: int, last_call: Call | None, status: int, stacks: Sequence[Sequence[Frame]], errors: str
) -> RankFailed:
    if status >= 0:
        text = f"rank {rank} exited with status {status} before it had returned"
    else:
        names = {number.value: number.name for number in signal.Signals}
        text = f"rank {rank} was killed by {names.get(-status, f'signal {-status}')}"
    if stacks:
        text += words.place(most_telling(stacks[-1])).replace("\n", "\n  ")
    elif last_call:
        text += f"\nIts last call was {words.call_in_full(last_call)}"
    if lines := errors.splitlines()[-3:]:
        text += "\nIts last words were" + "".join(f"\n  {words.shortened(line)}" for line in lines)
    if status == -signal.SIGKILL:
        text += "\nThe system does that to a process when memory runs out."
    return RankFailed(text, rank)


def _calls(calls: Mapping[int, Call]) -> dict[int, list[tuple[str, str, str]]]:
    return {
        rank: [("calls", "call", words.call(call) + words.place(call.origin.frames))]
        for rank, call in calls.items()
    }


def _whereabouts(ranks: Sequence[RankStatus], waits: Waits) -> str:
    states = {rank: _activities(status, waits.get(rank, ())) for rank, status in enumerate(ranks)}
    return words.listing(states)


def _awaited(status: RankStatus, wait: Wait) -> list[Call]:
    unfinished = {call.id: call for call in status.awaited}
    return [unfinished[call] for call in wait.calls if call in unfinished]


def _activities(status: RankStatus, waits: Sequence[Wait]) -> list[tuple[str, str, str]]:
    if status.has_returned:
        return [("has", "have", f"returned, after {words.count(status.collectives, 'collective')}")]
    activities = []
    for wait in waits:
        if calls := _awaited(status, wait):
            text = words.call(calls[0]) + words.place(calls[0].origin.frames)
            if wait.origin.frames[:1] != calls[0].origin.frames[:1]:
                text += words.place(wait.origin.frames[:1], "waiting at")
            activities.append(("waits in", "wait in", text))
    return activities or [("is", "are", "not running")]


def _fix(ranks: Sequence[RankStatus], waits: Waits) -> str:
    calls = [
        call for rank, own in waits.items() for wait in own for call in _awaited(ranks[rank], wait)
    ]
    calls = [call for call in calls if call.verb not in IDLE_VERBS]
    verbs = {call.verb for call in calls}
    if any(call.title == "init_process_group" for call in calls):
        return "Every rank must call init_process_group."
    if "store" in verbs or not calls:
        return "Some rank must set a key in the same store before another can get it."
    if "group" in verbs:
        return "Every rank must call new_group for every group, with the same ranks, in one order."
    if "recv" in verbs:
        fix = "Every recv needs a send to its rank, on the same group and with the same tag."
        for sender, send in [status.unreceived for status in ranks if status.unreceived][:1]:
            assert send.group
            who = send.group.members[sender]
            fix += f" Nobody has received rank {who}'s {words.call_in_full(send)}"
        return fix
    if "send" in verbs:
        return (
            "A send ends only when its receiver calls recv. Let one side receive first, or start "
            "both with isend and irecv, or with batch_isend_irecv, before waiting for either."
        )
    if any(call.origin.is_in_pass for call in calls):
        return _UNEVEN
    if len({call.group for call in calls}) > 1:
        return "Ranks that share several groups must use them in the same order."
    return (
        "Every rank of a group must make the same collectives in the same order: look for an "
        "early return, or a branch or a loop count that depends on the rank."
    )
