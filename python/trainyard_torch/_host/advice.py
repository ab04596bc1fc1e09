"""The last lines of a diagnosis: the likely cause, chosen by the evidence, and its fix."""

import ast
import functools
import re
from collections.abc import Mapping, Sequence

from .. import _source
from .. import _words as words
from .._frames import Frame, Owner, owner
from .._native import RankStatus
from .._observations import Progress
from .._protocol import BLIND_POLL, TIMER_VERBS, Call

LAYOUTS = (
    "A backend moves memory as it lies, so tensors of different layouts would be scrambled without "
    "an error. Use .contiguous() on all ranks."
)
SKIPPED_MODULE = (
    "Every rank must run the same FSDP modules in the same order, forward and backward. Call an "
    "expert that has no tokens on an empty batch, skip a batch only if all ranks do, or shard the "
    "branches as one module."
)
SLEEPING = (
    "A rank that sleeps until a file or a key appears needs another to make it, and none is about "
    "to. Only if they wait for something outside the job, raise wall_limit (--wall-limit)."
)

_ORDER = (
    "Collectives are matched by their order: look for one that only some ranks make, as under "
    "`if rank == 0:`."
)
_ARGUMENTS = "Every rank must give a collective the same dtype, number of elements, op and root."
_RAISE = "raise wall_limit (--wall-limit)"
_AGREE = (
    "ranks must agree on an early stop or a skipped batch: all_reduce the flag, or the loss that "
    "decides it."
)
_POLLING = re.compile(r"exists|is_?file|is_?dir|listdir|glob|open\(|empty\(|poll\(|is_set\(")
_MOST_LINES_OF_A_POLL = 5
# A condition that picks some ranks. `local_rank != -1` holds on all of them.
_ON_RANK = re.compile(
    r"(?i)rank(?!.*-1)|master|main_proc|is_main|global_zero|primary|\b(r|gpu|gpu_id) [=!]= 0"
)


def for_mismatch(calls: Mapping[int, Call], progress: Mapping[int, Progress]) -> str:
    if any(call.verb == "group" for call in calls.values()):
        return (
            "Every rank must call new_group for every group, its own or not, in the same order, "
            "unless its members pass use_local_synchronization=True."
        )
    places = {_place(call) for call in calls.values()}
    if len(places) > 1 and (fix := _for_parted_ranks({r: [c] for r, c in calls.items()}, progress)):
        return fix
    if len({call.title for call in calls.values()}) > 1:
        return _ORDER + _if_training(progress)
    if len({call.layout for call in calls.values()}) > 1:
        return LAYOUTS
    if len(places) > 1:
        return f"{_ORDER}\nIf these lines are meant to pair: {_ARGUMENTS}"
    return _ARGUMENTS


def for_deadlock(
    ranks: Sequence[RankStatus],
    awaited: Mapping[int, Sequence[Call]],
    progress: Mapping[int, Progress],
) -> str:
    """`awaited` has all ranks, with no calls for one that has returned."""
    calls = [call for own in awaited.values() for call in own]
    if any(call.name == BLIND_POLL for call in calls):
        return "On gloo, is_completed() of a send or a receive is false until its wait()."
    calls = [call for call in calls if call.verb not in TIMER_VERBS]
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
        return _for_nccls_messages(messages)
    if "recv" in verbs:
        fix = "Every recv needs a send to its rank, on the same group and with the same tag."
        for sender, send in [status.unreceived for status in ranks if status.unreceived][:1]:
            assert send.group
            who = send.group.present[sender]
            fix += f" Nobody has received rank {who}'s {words.call_in_full(send)}"
        return fix
    if "send" in verbs:
        return (
            "A send ends only when its receiver calls recv. Let one side receive first, or put "
            "each rank's sends and receives into one batch_isend_irecv."
        )
    if fix := _for_parted_ranks(awaited, progress):
        return fix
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
    ) + _if_training(progress)


def _if_training(progress: Mapping[int, Progress]) -> str:
    """A library makes calls of its own between passes, and ranks may part at those."""
    has_trained = any(each.steps for each in progress.values())
    return f" In a training loop, {_AGREE}" if has_trained else ""


def for_wall_limit(stack: Sequence[Frame], is_busy: bool) -> str:
    """`stack` is that of the rank's main thread, innermost frame first."""
    files = " ".join(frame.file for frame in stack)
    if not is_busy:
        return (
            "It is not computing, but waits for something that trainyard does not simulate. Only "
            "one rank runs at a time, so if that is another rank's lock, queue or socket, it never "
            "comes: use a barrier or a store, and hold no lock over a collective. For a download "
            f"or a child process, {_RAISE}."
        )
    if "<frozen importlib" in files:
        return f"It is still importing. Import heavy modules before the run, or {_RAISE}."
    if "inductor/" in files:
        return f"It is compiling for the CPU. Set TORCH_COMPILE_DISABLE=1, or {_RAISE}."
    if _is_polling(stack):
        return (
            "It is in a loop that never pauses. Only one rank runs at a time, so a loop that waits "
            f"for another rank's file needs a time.sleep. If the loop ends by itself, {_RAISE}."
        )
    return (
        "It is computing, and a CPU is far slower than a GPU. Use a smaller model, shorter "
        f"sequences or less data, or {_RAISE}."
    )


def _is_polling(stack: Sequence[Frame]) -> bool:
    """Whether the rank is in a `while` that does nothing, or only looks for a file or a flag."""
    frame = next((each for each in stack if owner(each.file) <= Owner.TORCH), None)
    if not frame or owner(frame.file) == Owner.TORCH:
        return False
    for loop in _source.enclosing(frame, ast.While)[:1]:
        is_idle = all(isinstance(each, ast.Pass | ast.Continue) for each in loop.body)
        is_short = (loop.end_lineno or 0) - loop.lineno <= _MOST_LINES_OF_A_POLL
        return is_idle or is_short and bool(_POLLING.search(ast.unparse(loop)))
    return False


def _conditions_on_rank(frames: Sequence[Frame]) -> dict[tuple[str, int], str]:
    """The branches that have led to a call and that pick ranks, by their places."""
    return {
        (frame.file, branch.lineno): ast.unparse(branch.test)
        for frame in frames
        for branch in _source.enclosing(frame, ast.If)
        if _ON_RANK.search(ast.unparse(branch.test)) and frame.line >= branch.body[0].lineno
    }


def _for_branch_on_rank(calls: Mapping[int, Sequence[Call]]) -> str:
    conditions = functools.cache(_conditions_on_rank)
    within: dict[tuple[tuple[str, int], str], list[int]] = {}
    for rank, own in calls.items():
        for condition in conditions(own[0].origin.frames).items() if own else ():
            within.setdefault(condition, []).append(rank)
    for (_, text), ranks in within.items():
        group = calls[ranks[0]][0].group
        if group and (calls.keys() & group.members) - set(ranks):
            return (
                f"Only {words.ranks(ranks)} got to a collective in a branch of "
                f"`if {words.shortened(text)}:`. All ranks must make it, so move it out of that "
                "branch, and keep only the printing or writing there."
            )
    return ""


def _place(call: Call) -> object:
    origin = call.origin
    return origin.frames, origin.library, origin.module, origin.is_in_pass, origin.api


def _for_parted_ranks(calls: Mapping[int, Sequence[Call]], progress: Mapping[int, Progress]) -> str:
    """For ranks that have gone different ways in a training loop. It is empty for others."""
    origins = {rank: own[0].origin for rank, own in calls.items() if own}
    saving = [rank for rank, origin in origins.items() if origin.is_for_checkpoint]
    if 0 < len(saving) < len(calls):
        return (
            f"Only {words.ranks(saving)} got to a call that gathers, saves or loads the model's "
            "state, and that is a collective. Make it on all ranks, and keep only the writing of a "
            "file under `if rank == 0:`."
        )
    in_pass = [rank for rank, origin in origins.items() if origin.is_in_pass]
    evaluating = [rank for rank in in_pass if progress[rank].is_evaluating]
    if 0 < len(evaluating) < len(calls):
        return (
            f"Only {words.ranks(evaluating)} got to this evaluation, and a forward pass through "
            "DDP or FSDP is a collective. Evaluate the same number of batches on all ranks or, "
            "with DDP, call `model.module`."
        )
    if fix := _for_branch_on_rank({r: [] if r in in_pass else own for r, own in calls.items()}):
        return fix
    lengths = [each.epoch_length for each in progress.values() if each.epoch_length is not None]
    drawn = {each.most_batches for each in progress.values()}
    if lengths and len(drawn) > 1 and min(lengths) < (most := max(drawn)):
        return (
            f"One rank's loader has run out after {words.count(min(lengths), 'batch')}, and "
            f"another's has {most} or more. Every pass of a distributed model is a collective, so "
            "use a DistributedSampler, or `with model.join():` round the loop."
        )
    if not in_pass:
        return ""
    modules = {origins[rank].module for rank in in_pass}
    if len(in_pass) == len(calls) and len(modules) > 1:
        return SKIPPED_MODULE
    fix = (
        "Some ranks have left the loop, or skipped a pass, and the others have not. Every pass of "
        f"a distributed model is a collective, so {_AGREE}"
    )
    if not any(each.most_batches for each in progress.values()):
        fix += (
            " If they only have unequal amounts of data, put `with model.join():` round the loop."
        )
    return fix


def _for_nccls_messages(calls: Sequence[Call]) -> str:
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
