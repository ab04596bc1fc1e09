"""The wording of a failed job, in PyTorch's terms."""

import signal
from collections.abc import Mapping, Sequence

from .. import _words as words
from .._errors import Deadlock, Error, InvalidInput, Mismatch, RankFailed, TimeLimit
from .._frames import Owner, most_telling, owner
from .._native import Failure, RankStatus
from .._protocol import BLIND_POLL, IDLE_VERBS, Call, Deadline, Frame, Raised, Wait
from .._settings import Settings
from .watchdog import EndlessPolling, EndlessSleeping, EndlessWaiting

# What the threads of each rank wait for. The simulator knows only which calls are unfinished.
Waits = Mapping[int, Sequence[Wait]]

_UNEVEN = (
    "Every forward and backward pass of a distributed model is a meeting of all ranks, so all need "
    "the same number of batches. Use a DistributedSampler, or `with model.join():` round the loop. "
    "To run the model on one rank alone, call `model.module`."
)
_LAYOUTS = (
    "A backend moves memory as it lies, so tensors of different layouts would be scrambled without "
    "an error. Use .contiguous() on all ranks."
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
    if isinstance(failure.cause, EndlessWaiting):
        what = (
            f"deadlock: no rank can go on, and a timeout has passed at {words.time(failure.time)}"
        )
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
    elif len({call.layout for call in calls.values()}) > 1:
        fix = _LAYOUTS
    else:
        fix = "Every rank must give a collective the same dtype, number of elements, op and root."
    return Mismatch(f"ranks disagree on {what}{words.listing(states)}\n{fix}")


def wrong_size(calls: Mapping[int, Call]) -> Mismatch:
    fix = "The receiver's tensor must have the dtype and the number of elements of the sender's."
    if len({call.layout for call in calls.values()}) > 1:
        fix = _LAYOUTS
    return Mismatch(f"what is sent is not what is expected{words.listing(_calls(calls))}\n{fix}")


def other_tags(calls: Mapping[int, Call]) -> str:
    return (
        f"a message has gone to a receive with another tag{words.listing(_calls(calls))}\n"
        "NCCL ignores tags, and pairs sends with receives by their order. Make them in the same "
        "order on both ranks."
    )


def timed_out(rank: int, deadline: Deadline, waits: Waits) -> str:
    """`waits` has the ranks that have started, as they were at the deadline."""
    states = {
        other: [_activity(wait, wait.calls) for wait in own] or [("has", "have", "returned")]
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
    unfinished = {call.id for call in status.awaited}
    return [call for call in wait.calls if call.id in unfinished]


def _activities(status: RankStatus, waits: Sequence[Wait]) -> list[tuple[str, str, str]]:
    if status.has_returned:
        return [("has", "have", f"returned, after {words.count(status.collectives, 'collective')}")]
    activities = [_activity(wait, calls) for wait in waits if (calls := _awaited(status, wait))]
    return activities or [("is", "are", "not running")]


def _activity(wait: Wait, calls: Sequence[Call]) -> tuple[str, str, str]:
    call = wait.held or calls[0]
    text = words.call(call) + words.place(call.origin.frames)
    if wait.origin.frames[:1] != call.origin.frames[:1]:
        text += words.place(wait.origin.frames[:1], "waiting at")
    if wait.held:
        text += f"\nbehind {words.call(calls[0])}{words.place(calls[0].origin.frames[:1])}"
    return ("waits in", "wait in", text)


def _fix(ranks: Sequence[RankStatus], waits: Waits) -> str:
    calls = [
        call for rank, own in waits.items() for wait in own for call in _awaited(ranks[rank], wait)
    ]
    if any(call.name == BLIND_POLL for call in calls):
        return "On gloo, is_completed() of a send or a receive is false until its wait()."
    calls = [call for call in calls if call.verb not in IDLE_VERBS]
    verbs = {call.connects_for or call.verb for call in calls}
    if any(call.title == "init_process_group" for call in calls):
        return "Every rank must call init_process_group."
    if any(call.title == "split_group" for call in calls):
        return "Every rank of a group must call split_group on it, whether it gets a group or not."
    if "store" in verbs or not calls:
        return "Some rank must set a key in the same store before another can get it."
    if "group" in verbs:
        return "Every rank must call new_group for every group, with the same ranks, in one order."
    if messages := [call for call in calls if call.ignored_tag is not None]:
        return _fix_for_nccls_messages(messages)
    if "recv" in verbs:
        fix = "Every recv needs a send to its rank, on the same group and with the same tag."
        for sender, send in [status.unreceived for status in ranks if status.unreceived][:1]:
            assert send.group
            who = send.group.members[sender]
            fix += f" Nobody has received rank {who}'s {words.call_in_full(send)}"
        return fix
    if "send" in verbs:
        return (
            "A send ends only when its receiver calls recv. Let one side receive first, or put "
            "each rank's sends and receives into one batch_isend_irecv."
        )
    if any(call.origin.is_in_pass for call in calls):
        return _UNEVEN
    connecting = {call.group for call in calls if call.connects_for}
    if any(call.group in connecting for call in calls if not call.connects_for):
        return (
            "Some ranks have changed to another GPU, for which NCCL makes a new communicator that "
            "the others never join. Call torch.cuda.set_device first, and give init_process_group "
            "a device_id, without which a first barrier guesses its GPU from the rank."
        )
    groups = {call.group for call in calls if call.group}
    if len({(group.label, group.members) for group in groups}) < len(groups):
        return (
            "A group gives tensors on the CPU to one backend, and those on a GPU to another. "
            "All ranks must have a collective's tensors on the same type of device."
        )
    if len(groups) > 1:
        return "Ranks that share several groups must use them in the same order."
    return (
        "Every rank of a group must make the same collectives in the same order: look for an "
        "early return, or a branch or a loop count that depends on the rank."
    )


def _fix_for_nccls_messages(calls: Sequence[Call]) -> str:
    fix = (
        "Every send needs a recv, and NCCL runs a communicator's calls in order: isend then irecv "
        "on both sides can hang, as can a receive that is open across a collective. Put each "
        "rank's sends and receives into one batch_isend_irecv, or let one side receive first."
    )
    if len({call.tag for call in calls}) > 1:
        fix += (
            " Without a device_id, what is sent in a batch can only be received in a batch, as "
            "other messages use a communicator of their two ranks."
        )
    if any(call.connects_for for call in calls):
        fix += (
            " A communicator's first call blocks until all its ranks have made one, even if it is "
            "asynchronous. For a batch those are all ranks of the group, so call barrier() first."
        )
    return fix
