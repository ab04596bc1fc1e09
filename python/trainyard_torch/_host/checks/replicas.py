"""The check `replicas`: the ranks' copies of a parameter must be the same after each step."""

from collections.abc import Hashable
from dataclasses import dataclass

from ... import _checks
from ... import _words as words
from ..._observations import Replica, Synchronising

# Local SGD lets the copies drift, and averages them at least this often.
_MOST_LOCAL_STEPS = 1000
_MAY_BE_LOCAL_SGD = (Synchronising.TURNED_OFF, Synchronising.OWN_HOOK)


@dataclass
class _First:
    """The first copy that is reported, with which the others are compared."""

    rank: int
    replica: Replica
    missing: int


class Replicas:
    def __init__(self, checked: set[str]) -> None:
        self._checked = checked
        self._firsts: dict[Hashable, _First] = {}
        # Since which update each model's copies have been apart, and the message for that.
        self._apart: dict[Hashable, tuple[int, str]] = {}
        self._local_sgd: set[Hashable] = set()

    def note(self, rank: int, replica: Replica) -> None:
        model = replica.members, replica.serial
        new = _First(rank, replica, len(replica.members))
        first = self._firsts.setdefault((model, replica.updates), new)
        first.missing -= 1
        if not first.missing:
            del self._firsts[model, replica.updates]
        if first is new or model in self._local_sgd:
            return
        self._checked.add("replicas")
        pair = dict(sorted({first.rank: first.replica, rank: replica}.items()))
        is_local = all(each.synchronising in _MAY_BE_LOCAL_SGD for each in pair.values())
        names = _differing(first.replica, replica)
        if not names:
            if is_local and replica.may_be_averaged:
                self._local_sgd.add(model)
                self._apart.pop(model, None)
        elif model in self._apart:
            since, message = self._apart[model]
            if replica.updates > since + _MOST_LOCAL_STEPS:
                raise _checks.failure("replicas", message)
        elif is_local and replica.updates:
            self._apart[model] = replica.updates, _describe(pair, names)
        else:
            raise _checks.failure("replicas", _describe(pair, names))

    def finish(self) -> None:
        for _, message in self._apart.values():
            raise _checks.failure("replicas", message)


def _differing(one: Replica, other: Replica) -> list[str]:
    names = []
    for name, (after, later) in one.digests.items():
        other_after, other_later = other.digests.get(name, (after, later))
        if after != other_after and later != other_later and None not in (later, other_later):
            names.append(name)
    return names


def _describe(pair: dict[int, Replica], names: list[str]) -> str:
    (rank, one), (other_rank, other) = pair.items()
    when = f"{'after' if one.updates else 'before'} step {one.step}"
    more = f" and {len(names) - 1} more differ" if names[1:] else " differs"
    return (
        f"{when}, the parameter {words.shortened(names[0])}{more} between ranks {rank} and "
        f"{other_rank}{words.indented_place(one.frames)}\n{_cause(one, other, names[0])}"
    )


def _cause(one: Replica, other: Replica, name: str) -> str:
    ways = {one.synchronising, other.synchronising}
    if name in one.unknown_to_ddp and one.updates:
        return (
            "DDP does not average its gradient, as it was added, replaced or unfrozen after the "
            "model was wrapped. Wrap the model again after such a change."
        )
    if not one.updates and Synchronising.DTENSOR in ways:
        return (
            "The ranks have different starting weights, and neither fully_shard nor "
            "DTensor.from_local copies them. Give all ranks one seed while they build the model, "
            "or broadcast the weights."
        )
    if not one.updates and Synchronising.BY_HAND in ways:
        return (
            "The ranks average their gradients, but have different starting weights. Broadcast "
            "the weights from rank 0, or give all ranks one seed while they build the model."
        )
    if not one.updates:
        return (
            "The ranks have different starting weights. DDP copies those of rank 0 only when it "
            "wraps the model, so build and load all weights before that, or load them on all ranks."
        )
    if Synchronising.BYPASSED in ways:
        return (
            "The forward pass went round the DDP wrapper, so no gradient was averaged. Call the "
            "wrapper itself, and not model.module, one of its methods or the unwrapped model."
        )
    if Synchronising.TURNED_OFF in ways:
        return (
            "Synchronising was left off, and the weights were not averaged either. The last "
            "forward pass before a step must be outside no_sync(), with require_backward_grad_sync "
            "true."
        )
    if one.forward_passes != other.forward_passes:
        return "One rank has skipped a step that the other has made. All must decide that alike."
    if one.learning_rates != other.learning_rates:
        rates = " and ".join(words.shortened(str(each.learning_rates)) for each in (one, other))
        return (
            f"The learning rates differ: {rates}. Step the scheduler on all ranks, and give it "
            "only values that are the same on all, such as a loss after all_reduce."
        )
    if Synchronising.OWN_HOOK in ways:
        return "DDP's communication hook may have given the ranks different gradients."
    if Synchronising.DTENSOR in ways:
        return (
            "Its placement is Replicate, so its gradient must be the same on those ranks. Look for "
            "synchronising left off, for inputs or dropout that differ between them, and for a "
            "to_local() without grad_placements."
        )
    return (
        "Look for what only one rank does, or does with values of its own: loading weights or the "
        "optimizer's state, changing gradients or weights, or a further backward pass that goes "
        "round the wrapper, as torch.autograd.grad does."
    )
