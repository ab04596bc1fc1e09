"""The check `other-gpu`: a rank must not put memory on a GPU that another rank works on.

A rank works on the GPUs of its NCCL communicators. While it has none, it works on the one that it
has last chosen with `set_device`. Ranks say so in a store, as a GPU that nobody works on is free
for any of them.
"""

from ... import _frames
from ..._frames import Frame
from .. import node, scheduler
from ..store import SharedStore
from . import devices

# Each line has a rank and the GPUs that it works on. A rank's last line holds.
_CLAIMS = "claims"

_bound: set[int] = set()
_own: set[int] = set()
# Where memory was first put on each GPU.
_first_uses: dict[int, tuple[Frame, ...]] = {}


def bind(index: int) -> None:
    """A NCCL communicator is made on this GPU."""
    _bound.add(index)
    _claim(set(_bound))


def choose(index: int) -> None:
    """This is `set_device`."""
    devices.exchange(index)
    if index >= 0 and not _bound:
        _claim({index})


def note_first_use(index: int) -> None:
    if index not in _first_uses:
        _first_uses[index] = _frames.here().frames
        check()


def check() -> None:
    """The owner may say so only later, so this is called once more when the rank ends."""
    if _own and _first_uses and len(node.current().ranks) > 1:
        node.checked.add("other-gpu")
    foreign = _first_uses.keys() - _own
    if not _own or not foreign or not scheduler.current().is_own_process():
        return
    owners = _other_owners()
    for index in sorted(foreign):
        if (owner := owners.get(devices.physical(index))) is not None:
            node.fail_check(
                "other-gpu",
                f"works on cuda:{min(_own)}, and has put memory on cuda:{index}, the GPU of rank "
                f"{owner}. Call torch.cuda.set_device first, and give torch.load a map_location.",
                _first_uses[index],
            )


def _store() -> SharedStore:
    return SharedStore(f"GPUs of node {node.current().index}")


def _claim(indices: set[int]) -> None:
    global _own
    rank = scheduler.current()
    if indices != _own and rank.is_own_process():
        _own = indices
        numbers = [rank.rank, *map(devices.physical, sorted(indices))]
        _store().append(_CLAIMS, " ".join(map(str, numbers)) + "\n")
        check()


def _other_owners() -> dict[int, int]:
    """Another rank that works on each GPU, by the GPU's number in the node."""
    claims = {}
    for line in _store().get(_CLAIMS).splitlines():
        rank, *gpus = map(int, line.split())
        claims[rank] = gpus
    del claims[scheduler.current().rank]
    return {gpu: rank for rank, gpus in claims.items() for gpu in gpus}
