"""The check `other-gpu`: a rank must not put memory on a GPU that another rank works on.

A rank works on the GPUs of its NCCL communicators. While it has none, it works on those that it has
chosen with `set_device` and then put memory on. Ranks say so in a store, as a GPU that nobody works
on is free for any of them.
"""

from ... import _frames
from ..._protocol import Frame
from .. import node, scheduler
from ..store import SharedStore
from . import devices

_bound: set[int] = set()
_chosen: set[int] = set()
# Where memory was first put on each GPU.
_first_uses: dict[int, tuple[Frame, ...]] = {}


def bind(index: int) -> None:
    """A NCCL communicator is made on this GPU."""
    if index not in _bound:
        _bound.add(index)
        _claim(index)
        check()


def note_first_use(index: int) -> None:
    if not scheduler.current().is_own_process():
        return
    _first_uses[index] = _frames.here().frames
    if index == devices.chosen and not _bound:
        _chosen.add(index)
        _claim(index)
    check()


def check() -> None:
    """The owner may say so only later, so this is called once more when the rank ends."""
    own = _bound or _chosen
    if not own:
        return
    for index in sorted(_first_uses.keys() - own):
        if (owner := _other_owner(index)) is not None:
            node.fail_check(
                "other-gpu",
                f"works on cuda:{min(own)}, and has put memory on cuda:{index}, the GPU of rank "
                f"{owner}. Call torch.cuda.set_device first, and give torch.load a map_location.",
                _first_uses[index],
            )


def _store() -> SharedStore:
    return SharedStore(f"GPUs of node {node.current().index}")


def _claim(index: int) -> None:
    _store().append(str(devices.physical(index)), f"{scheduler.current().rank} ")


def _other_owner(index: int) -> int | None:
    key = str(devices.physical(index))
    owners = set(map(int, _store().get(key).split())) if _store().has(key) else set()
    return min(owners - {scheduler.current().rank}, default=None)
