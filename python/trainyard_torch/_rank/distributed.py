"""The replacements that point `torch.distributed` at the simulator."""

import inspect
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from .._protocol import Timeout
from . import scheduler, store
from .backends import nccl
from .backends.options import ProcessGroupNCCL
from .gpu import devices
from .group import Group
from .group_identity import BACKEND, backends_by_device
from .patches import backends as patches

# How many times this rank has called `init_process_group`.
_default_groups = 0
_rendezvous = itertools.count()


def register_backend() -> None:
    def make(options: Any, backend_options: object) -> Group:
        return Group(options.store, options.group_rank, options.group_size, options.group_id)

    dist.Backend.register_backend(BACKEND, make, extended_api=True, devices=["cpu"])
    patches.provide_nccl(ProcessGroupNCCL)


def making_simulated_groups(original: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)

    def new_group(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        members = given["global_ranks_in_group"]
        asked = given["backend"]
        if asked == "undefined":
            asked = "nccl" if devices.count() else "gloo"
        names = backends_by_device(asked)
        is_split = False
        if not members:
            place = _true_place(given["group_rank"], given["group_size"])
            given["group_rank"], given["group_size"] = place
            _meet_at_start(given["timeout"])
        elif is_split := _is_split_from_default_group(names, given):
            dist.group.WORLD.meet_to_split("new_group")
        made, store = original(**given | {"backend": dist.Backend(BACKEND), "device_id": None})
        # For a tag that it knows, PyTorch gives a group that is open already.
        if isinstance(made, Group) and not made.known_devices:
            options = given.get("backend_options")
            made.open(members, names, given["timeout"], options, given.get("device_id"))
            if len(members) > 1 and not is_split:
                _claim_name(given["group_name"], members)
            # Programs branch on `get_backend()`, so it says what they asked for.
            pairs = ",".join(f"{device}:{name}" for device, name in names.items())
            patches.record_backend(
                made, dist.Backend(asked), asked if ":" in asked else pairs, store
            )
        return made, store

    return new_group


def batching(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def batch_isend_irecv(p2p_op_list: Any) -> Any:
        patches.check_batch(p2p_op_list)
        group = p2p_op_list[0].group or dist.group.WORLD
        backend = group.get_backend(p2p_op_list[0].tensor.device)
        if not backend.supports_coalescing:
            return original(p2p_op_list)
        backend.begin_batch()
        try:
            original(p2p_op_list)
        finally:
            work = backend.end_batch()
        return [work]

    return batch_isend_irecv


def set_timeout(timeout: timedelta, group: Any = None) -> None:
    group = group or dist.group.WORLD
    if not isinstance(group, Group):
        raise ValueError("Invalid process group specified")
    group.set_timeout(timeout)


def rendezvous(
    url: str, rank: int = -1, world_size: int = -1, **_: object
) -> Iterator[tuple[store.SharedStore, int, int]]:
    if url.startswith("env:"):
        rank = int(_variable("RANK")) if rank == -1 and "rank=" not in url else rank
        if world_size == -1 and "world_size=" not in url:
            world_size = int(_variable("WORLD_SIZE"))
        _variable("MASTER_ADDR")
        port = _variable("MASTER_PORT")
    else:
        port = urlsplit(url).netloc.rpartition(":")[2] if url.startswith("tcp:") else ""
    number = next(_rendezvous)
    if port and (other := _first_to_differ(f"port of rendezvous {number}", str(int(port)))):
        raise dist.DistNetworkError(
            f"This rank looks for the others at port {port}, and {other}, so they would never "
            "meet. Choose the port once, before the ranks start."
        )
    shared = store.SharedStore(f"rendezvous {number}").kept()
    yield shared, *_true_place(rank, world_size)


def register_python_comm_hook(model: Any, kind: Any) -> None:
    """These compute the same as DDP's hooks in C++."""
    hooks = {
        "ALLREDUCE": default_hooks.allreduce_hook,
        "FP16_COMPRESS": default_hooks.fp16_compress_hook,
    }
    model.register_comm_hook(model.process_group, hooks[kind.name])


def _variable(name: str) -> str:
    if not os.environ.get(name):
        raise ValueError(
            "Error initializing torch.distributed using env:// rendezvous: environment variable "
            f"{name} expected, but not set"
        )
    return os.environ[name]


def _is_split_from_default_group(names: dict[str, str], given: dict[str, Any]) -> bool:
    """With a `device_id`, NCCL splits each new communicator off that of all ranks.

    A group whose name is no number was asked for by its members alone.
    """
    parent = dist.group.WORLD
    if not parent.bound_device_id or getattr(given.get("backend_options"), "lazy_init", False):
        return False
    is_nccl = parent.name() in nccl.NAMES and parent.name() == names.get("cuda")
    return is_nccl and given["group_name"].isdecimal()


def _claim_name(name: str, members: Sequence[int]) -> None:
    """A group's members find each other under its name, which counts the calls of `new_group`."""
    key = f"group {name} after {_default_groups} default groups"
    if other := _first_to_differ(key, str(sorted(members))):
        raise dist.DistBackendError(
            f"The group {name!r} of this rank has the ranks {sorted(members)}, and that of "
            f"{other}. On a cluster they would mix up their addresses, and hang. Call new_group "
            "for every group on all ranks, or give it use_local_synchronization=True."
        )


def _first_to_differ(key: str, value: str) -> str:
    """Nothing if the first rank to come has the same value, and otherwise "rank 3 has VALUE"."""
    own = f"rank {scheduler.current().rank} has {value}"
    first = store.SharedStore("agreements").compare_set(key, "", own).decode()
    return "" if first.endswith(f" has {value}") else first


def _meet_at_start(timeout: timedelta) -> None:
    """Like any rendezvous, `init_process_group` waits for all ranks."""
    global _default_groups
    _default_groups += 1
    rank = scheduler.current()
    call = rank.describe("store", "init_process_group()", title="init_process_group")
    shared = store.SharedStore(f"init_process_group {_default_groups}")
    if shared.meet(
        len(rank.setup.running or range(rank.size)), call, Timeout(timeout.total_seconds())
    ):
        # The last to come lets the others go first, so that ranks go on in the order of coming.
        rank.wait([rank.start("poll", "init_process_group")])
    rank.dawdle("init_process_group")


def _true_place(rank: int, size: int) -> tuple[int, int]:
    own = scheduler.current()
    if rank not in (-1, own.rank) or size not in (-1, own.size):
        raise ValueError(
            f"init_process_group was given rank={rank} and world_size={size}, and this is rank "
            f"{own.rank} of {own.size}. Take them from the variables RANK and WORLD_SIZE."
        )
    return own.rank, own.size
