"""Points `torch.distributed` at the simulator."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch.distributed as dist

from . import internals, scheduler, store, work
from .group import Group, meet_at_start
from .patches import Patches

_default_groups = itertools.count()
_rendezvous = itertools.count()


def install(patches: Patches) -> None:
    internals.use_group_for_every_backend(patches, Group, _start_default_group)
    internals.replace_rendezvous(patches, _meet)
    internals.before_future_methods(work.complete_futures, work.poll_futures)
    internals.use_python_comm_hooks()
    patches.replace(dist, "TCPStore", store.TCPStore)
    patches.replace(dist, "FileStore", store.FileStore)
    # These would wait for real for a rank that is not running.
    patches.replace(dist.rpc, "init_rpc", _unsupported("torch.distributed.rpc"))
    for name in ("ProcessGroupGloo", "ProcessGroupNCCL"):
        if hasattr(dist, name):
            getattr(dist, name).__init__ = _unsupported(f"{name}(); use new_group")


def _meet(
    url: str, rank: int = -1, world_size: int = -1, **_: object
) -> Iterator[tuple[store.SharedStore, int, int]]:
    yield store.SharedStore(f"rendezvous {next(_rendezvous)}").kept(), *_check(rank, world_size)


def _start_default_group(rank: int, size: int) -> tuple[int, int]:
    place = _check(rank, size)
    meet_at_start(next(_default_groups))
    return place


def _check(rank: int, size: int) -> tuple[int, int]:
    own = scheduler.current()
    if rank not in (-1, own.rank) or size not in (-1, own.size):
        raise ValueError(
            f"init_process_group was given rank={rank} and world_size={size}, and this is rank "
            f"{own.rank} of {own.size}. Take them from the variables RANK and WORLD_SIZE."
        )
    return own.rank, own.size


def _unsupported(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"trainyard does not support {what}")

    return refuse
