"""The replacements that point `torch.distributed` at the simulator."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from . import scheduler, store
from .group import Group, meet_at_start
from .group_identity import BACKEND
from .patches import backends as patches

_default_groups = itertools.count()
_rendezvous = itertools.count()


def register_backend() -> None:
    dist.Backend.register_backend(BACKEND, Group, extended_api=True, devices=["cpu"])


def making_simulated_groups(original: Callable[..., Any]) -> Callable[..., Any]:
    def new_group(
        size: int, rank: int, members: list[int], backend: str, *args: Any, **kwargs: Any
    ) -> Any:
        if not members:
            rank, size = _true_place(rank, size)
            meet_at_start(next(_default_groups))
        kwargs["device_id"] = None
        made, store = original(size, rank, members, dist.Backend(BACKEND), *args, **kwargs)
        if isinstance(made, Group):
            made.name_device()
            # Programs branch on `get_backend()`, so it says what they asked for.
            asked = dist.Backend("gloo" if backend == "undefined" else backend)
            patches.record_backend(made, asked, asked if ":" in asked else f"cpu:{asked}", store)
        return made, store

    return new_group


def rendezvous(
    url: str, rank: int = -1, world_size: int = -1, **_: object
) -> Iterator[tuple[store.SharedStore, int, int]]:
    shared = store.SharedStore(f"rendezvous {next(_rendezvous)}").kept()
    yield shared, *_true_place(rank, world_size)


def register_python_comm_hook(model: Any, kind: Any) -> None:
    """These compute the same as DDP's hooks in C++."""
    hooks = {
        "ALLREDUCE": default_hooks.allreduce_hook,
        "FP16_COMPRESS": default_hooks.fp16_compress_hook,
    }
    model.register_comm_hook(model.process_group, hooks[kind.name])


def unsupported(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"trainyard does not support {what}")

    return refuse


def _true_place(rank: int, size: int) -> tuple[int, int]:
    own = scheduler.current()
    if rank not in (-1, own.rank) or size not in (-1, own.size):
        raise ValueError(
            f"init_process_group was given rank={rank} and world_size={size}, and this is rank "
            f"{own.rank} of {own.size}. Take them from the variables RANK and WORLD_SIZE."
        )
    return own.rank, own.size
