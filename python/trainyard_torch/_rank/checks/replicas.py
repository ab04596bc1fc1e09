"""A rank's part in the check `replicas`: it hashes the parameters that other ranks have copies of.

Nothing here holds a tensor, which would keep its memory, or refers to one weakly, after which
PyTorch could not move it to another device.
"""

import collections
import gc
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ... import _frames
from ..._observations import Replica, Synchronising
from ..._protocol import Call
from .. import node, scheduler, tensors
from ..patches import backends as backend_patches
from ..patches import training as patches

_serials = collections.Counter[tuple[Synchronising, tuple[int, ...]]]()


class _Copies:
    """Some parameters of one optimizer, which the `members` all have."""

    def __init__(self, how: Synchronising, members: Sequence[int]) -> None:
        self.how = how
        self.members = tuple(members)
        _serials[how, self.members] += 1
        self.serial = (how.name, _serials[how, self.members])
        self.updates = 0
        self.is_checked = True

    def replica(self, digests: dict[str, int], step: int) -> Replica:
        pairs = {name: (digest, digest) for name, digest in digests.items()}
        frames = _frames.here().frames
        return Replica(self.members, self.serial, self.updates, step, frames, pairs, self.how)


class _Wrapped(_Copies):
    """The parameters of a module that DDP wraps."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        super().__init__(Synchronising.DDP, dist.get_process_group_ranks(ddp.process_group))
        self.wrapper = weakref.ref(ddp)
        self.module = weakref.ref(ddp.module)
        self.ignored = frozenset(ddp.parameters_to_ignore)
        self.reduced = {name: id(each) for name, each in self.parameters() if each.requires_grad}
        self.forward_passes = 0
        # The rank's steps at the last of those, and what it has made of the gradients.
        self.last_pass = (-1, Synchronising.BYPASSED)

    def parameters(self) -> Iterator[tuple[str, Tensor]]:
        module = self.module()
        for name, parameter in module.named_parameters() if module is not None else ():
            if name not in self.ignored:
                yield name, parameter

    def replica(self, digests: dict[str, int], step: int) -> Replica:
        steps, how = self.last_pass
        return (
            super()
            .replica(digests, step)
            ._replace(
                synchronising=how if steps >= step - 1 else Synchronising.BYPASSED,
                unknown_to_ddp=frozenset(digests.keys() - self.reduced.keys()),
                forward_passes=self.forward_passes,
            )
        )


# The place of each named parameter among an optimizer's.
Places = dict[str, int]


class _Unreported(NamedTuple):
    """A step's result waits for its next use, as a program may first broadcast or average it."""

    replica: Replica
    optimizer: "weakref.ref[Optimizer]"
    places: Places
    # The value of `_moved` from which on that may have happened.
    enough: int


# By the module that is wrapped, so that a wrapper which the program drops at once still counts.
_wrapped = weakref.WeakKeyDictionary[nn.Module, _Wrapped]()
# What each optimizer has of those and of DTensors, and the sizes for which that was worked out.
_shares = weakref.WeakKeyDictionary[Optimizer, tuple[object, dict[_Copies, Places]]]()
_unreported: list[_Unreported] = []
# The program's own calls of `all_reduce`, by the storage and the bytes of their tensors.
_all_reduces = weakref.WeakKeyDictionary[object, dict[tuple[int, int], Call]]()
# The names of parameters by their ids. They are kept for a step, which may have many optimizers.
_names: dict[int, str] = {}
# The elements of all calls so far that were not for gradients.
_moved = 0
_moved_before_step = 0


def note_wrapper(ddp: DistributedDataParallel) -> None:
    if node.is_checking("replicas") and ddp.process_group.size() > 1:
        if earlier := _wrapped.get(ddp.module):
            earlier.is_checked = False
        _wrapped[ddp.module] = _Wrapped(ddp)


def note_forward(ddp: DistributedDataParallel) -> None:
    """A forward pass with gradients."""
    if wrapped := _wrapped.get(ddp.module):
        how = Synchronising.DDP
        if not ddp.require_backward_grad_sync:
            how = Synchronising.TURNED_OFF
        elif patches.has_own_hook(ddp):
            how = Synchronising.OWN_HOOK
        wrapped.forward_passes += 1
        wrapped.last_pass = (scheduler.current().progress.steps, how)
        if patches.has_hook_for_local_sgd(ddp):
            wrapped.is_checked = False


def note_join(ddp: DistributedDataParallel) -> None:
    """After a `join`, the ranks have made different steps, and their optimizers' states differ."""
    if wrapped := _wrapped.get(ddp.module):
        wrapped.is_checked = False


def note_call(call: Call, operands: Sequence[Tensor]) -> None:
    global _moved
    if not call.origin.is_in_pass and not backend_patches.is_in_backward():
        _moved += sum(tensor.numel() for tensor in {id(t): t for t in operands}.values())


def note_reduction(call: Call, operands: Sequence[Tensor]) -> None:
    assert call.group
    if call.verb == "allreduce" and call.origin.is_programs and len(call.group.members) > 1:
        for tensor in operands if node.is_checking("replicas") else ():
            calls = _all_reduces.setdefault(tensor.untyped_storage(), {})
            calls[tensor.storage_offset(), tensor.nbytes] = call


def before_step(optimizer: Optimizer) -> None:
    """The start is compared too, with the parameters that this optimizer leaves alone."""
    global _moved_before_step
    _moved_before_step = _moved
    rank = scheduler.current()
    for copies, places in _share(optimizer).items():
        if copies.how is Synchronising.BY_HAND and copies.updates:
            # A program that stops averaging, as for local SGD, lets its copies drift.
            stepped = [each for _, each in _at(optimizer, places) if each.grad is not None]
            calls = [_take_all_reduce(each) for each in stepped]
            groups = {call.group.members if call and call.group else () for call in calls}
            copies.is_checked = all(tuple(members) == copies.members for members in groups)
        if not copies.updates:
            named = copies.parameters() if isinstance(copies, _Wrapped) else _at(optimizer, places)
            rank.observations.append(copies.replica(_digests(named), rank.progress.steps + 1))


def after_step(optimizer: Optimizer) -> None:
    steps = scheduler.current().progress.steps
    rates = [group.get("lr") for group in optimizer.param_groups]
    for copies, places in _share(optimizer).items():
        copies.updates += 1
        named = list(_at(optimizer, places))
        replica = copies.replica(_digests(named), steps)
        size = sum(patches.local_part(parameter).numel() for _, parameter in named)
        replica = replica._replace(
            learning_rates=[rate for rate in rates if isinstance(rate, float)],
            # A hook of the optimizer's may do that.
            may_be_averaged=_moved >= _moved_before_step + size,
        )
        _unreported.append(_Unreported(replica, weakref.ref(optimizer), places, _moved + size))


def report() -> None:
    """The parameters are about to be used for another step, or the rank to return."""
    for replica, reference, places, enough in _unreported:
        if _moved >= enough:
            optimizer = reference()
            later = _digests(_at(optimizer, places)) if optimizer is not None else {}
            pairs = {name: (pair[0], later.get(name)) for name, pair in replica.digests.items()}
            replica = replica._replace(digests=pairs, may_be_averaged=True)
        scheduler.current().observations.append(replica)
    _unreported.clear()
    _names.clear()


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _at(optimizer: Optimizer, places: Places) -> Iterator[tuple[str, Tensor]]:
    parameters = _parameters(optimizer)
    return ((name, parameters[at]) for name, at in places.items() if at < len(parameters))


def _digests(named: Iterable[tuple[str, Tensor]]) -> dict[str, int]:
    found = {name: tensors.digest(patches.local_part(parameter)) for name, parameter in named}
    return {name: digest for name, digest in found.items() if digest is not None}


def _share(optimizer: Optimizer) -> dict[_Copies, Places]:
    if not node.is_checking("replicas"):
        return {}
    # Dropped wrappers count too, as each rank collects its garbage at another time.
    wrappers = sum(count for (how, _), count in _serials.items() if how is Synchronising.DDP)
    sizes = [len(group["params"]) for group in optimizer.param_groups], wrappers
    if optimizer not in _shares or _shares[optimizer][0] != sizes:
        parameters = _parameters(optimizer)
        if any(id(each) not in _names for each in parameters):
            _names.clear()
        found = _of_ddp(parameters) or _of_master_weights(parameters) or _by_hand(parameters)
        _shares[optimizer] = sizes, found | _of_dtensors(parameters)
    return {each: places for each, places in _shares[optimizer][1].items() if _is_kept_up(each)}


def _is_kept_up(copies: _Copies) -> bool:
    """A program that has used its wrapper, and then let go of it, has done with DDP."""
    is_dropped = isinstance(copies, _Wrapped) and copies.forward_passes and copies.wrapper() is None
    return copies.is_checked and not is_dropped


def _of_ddp(parameters: Sequence[Tensor]) -> dict[_Copies, Places]:
    place_of = {id(parameter): place for place, parameter in enumerate(parameters)}
    found: dict[_Copies, Places] = {}
    for wrapped in _wrapped.values():
        for name, parameter in wrapped.parameters():
            if id(parameter) in place_of and not isinstance(parameter, DTensor):
                found.setdefault(wrapped, {})[name] = place_of[id(parameter)]
                # A layer that has been replaced keeps its name.
                if wrapped.reduced.get(name) != id(parameter):
                    wrapped.reduced.pop(name, None)
    return found


def _of_master_weights(parameters: Sequence[Tensor]) -> dict[_Copies, Places]:
    """A model that has gradients and no optimizer is trained through copies of its shapes."""
    places = sorted(range(len(parameters)), key=lambda place: parameters[place].shape)
    for wrapped in _wrapped.values():
        named = [pair for pair in wrapped.parameters() if pair[1].requires_grad]
        named.sort(key=lambda pair: pair[1].shape)
        if not wrapped.updates and any(each.grad is not None for _, each in named):
            if [each.shape for _, each in named] == [parameters[at].shape for at in places]:
                return {wrapped: {name: at for (name, _), at in zip(named, places, strict=True)}}
    return {}


def _by_hand(parameters: Sequence[Tensor]) -> dict[_Copies, Places]:
    """The number of a gradient's call pairs the copies, as ranks may step different parameters."""
    by_members: dict[Sequence[int], Places] = {}
    for place, parameter in enumerate(parameters):
        if (call := _take_all_reduce(parameter)) and call.group:
            name = f"{_name_of(parameter)} (of all_reduce #{call.number})".lstrip()
            by_members.setdefault(call.group.members, {})[name] = place
    return {_Copies(Synchronising.BY_HAND, each): places for each, places in by_members.items()}


def _take_all_reduce(parameter: Tensor) -> Call | None:
    """The call that has reduced a parameter's gradient in place since this was last asked."""
    gradient = parameter.grad if _all_reduces and parameter.is_leaf else None
    if gradient is None or type(gradient) is not Tensor or gradient.layout is not torch.strided:
        return None
    view = tensors.plain(gradient, "all_reduce")
    calls = _all_reduces.get(view.untyped_storage(), {})
    return calls.pop((view.storage_offset(), view.nbytes), None)


def _of_dtensors(parameters: Sequence[Tensor]) -> dict[_Copies, Places]:
    by_members: dict[tuple[int, ...], list[int]] = {}
    for place, parameter in enumerate(parameters):
        if isinstance(parameter, DTensor) and len(members := _replicating(parameter)) > 1:
            by_members.setdefault(members, []).append(place)
    found: dict[_Copies, Places] = {}
    for members, places in by_members.items():
        named = found[_Copies(Synchronising.DTENSOR, members)] = {}
        for place in places:
            name = _name_of(parameters[place])
            named[name if name and name not in named else f"the optimizer's #{place}"] = place
    return found


def _replicating(parameter: Any) -> tuple[int, ...]:
    """The ranks that have the same part of a DTensor as this one."""
    mesh = parameter.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None or not any(each.is_replicate() for each in parameter.placements):
        return ()
    axes = zip(parameter.placements, coordinate, strict=True)
    index = tuple(slice(None) if placement.is_replicate() else at for placement, at in axes)
    return tuple(mesh.mesh[index].flatten().tolist())


def _name_of(parameter: Tensor) -> str:
    if not _names:
        # With this entry, the search is not repeated in a program that has no module.
        _names.update({0: ""} | _names_of_parameters())
    return _names.get(id(parameter), "")


def _names_of_parameters() -> dict[int, str]:
    """An optimizer knows no names, so they come from the outermost module that has each."""
    names: dict[int, str] = {}
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
    # A module that is half made has no lists yet.
    modules = [each for each in modules if "training" in vars(each)]
    inner = {id(child) for module in modules for child in module.children()}
    for module in modules:
        if id(module) not in inner:
            for name, parameter in module.named_parameters():
                names.setdefault(id(parameter), name)
    return names
