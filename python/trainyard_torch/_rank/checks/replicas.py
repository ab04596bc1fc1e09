"""A rank's part in the check `replicas`: it hashes the parameters that other ranks have copies of.

Nothing here holds a tensor, which would keep its memory, or refers to one weakly, after which
PyTorch could not move it to another device.
"""

import collections
import gc
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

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

_serials = collections.Counter[tuple[str, tuple[int, ...]]]()


class _Copies:
    """Some DTensors of one optimizer, which the `members` all have."""

    def __init__(self, kind: str, members: Sequence[int]) -> None:
        self.members = tuple(members)
        _serials[kind, self.members] += 1
        self.serial = (kind, _serials[kind, self.members])
        self.updates = 0
        self.is_checked = True

    def replica(self, digests: dict[str, int], step: int) -> Replica:
        pairs = {name: (digest, digest) for name, digest in digests.items()}
        frames = _frames.here().frames
        how = Synchronising.DTENSOR
        return Replica(self.members, self.serial, self.updates, step, frames, pairs, how)


class _Wrapped(_Copies):
    """The parameters of a module that DDP wraps."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        super().__init__("DDP", dist.get_process_group_ranks(ddp.process_group))
        self.wrapper = weakref.ref(ddp)
        self.module = weakref.ref(ddp.module)
        self.ignored = frozenset(ddp.parameters_to_ignore)
        self.reduced = {name for name, each in self.parameters() if each.requires_grad}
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
                unknown_to_ddp=frozenset(digests.keys() - self.reduced),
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


def before_step(optimizer: Optimizer) -> None:
    """The start is compared too, with the parameters that this optimizer leaves alone."""
    global _moved_before_step
    _moved_before_step = _moved
    rank = scheduler.current()
    for copies, places in _share(optimizer).items():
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
    sizes = ([len(group["params"]) for group in optimizer.param_groups], list(_wrapped.values()))
    if optimizer not in _shares or _shares[optimizer][0] != sizes:
        parameters = _parameters(optimizer)
        _shares[optimizer] = sizes, _of_ddp(parameters) | _of_dtensors(parameters)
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
    return found


def _of_dtensors(parameters: Sequence[Tensor]) -> dict[_Copies, Places]:
    by_members: dict[tuple[int, ...], list[int]] = {}
    for place, parameter in enumerate(parameters):
        if isinstance(parameter, DTensor) and len(members := _replicating(parameter)) > 1:
            by_members.setdefault(members, []).append(place)
    names = _names_of_parameters() if by_members else {}
    found: dict[_Copies, Places] = {}
    for members, places in by_members.items():
        named = found[_Copies("DTensor", members)] = {}
        for place in places:
            name = names.get(id(parameters[place]))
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
