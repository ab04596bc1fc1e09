"""The patches for process groups, stores, futures and the clock."""

import operator
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from ..patching import Patch, by
from ..unsupported import refusing

Class = TypeVar("Class", bound=type)

# This is the original, which does not poll.
is_future_done = torch._C.Future.done


def table() -> list[Patch]:
    from .. import clock, distributed, store, work
    from ..backends import options

    groups = "torch.distributed.distributed_c10d"
    ddp = "torch.nn.parallel.DistributedDataParallel"
    return [
        # Process groups and stores.
        Patch(
            "torch.distributed.distributed_c10d._new_process_group_helper",
            distributed.making_simulated_groups,
            "Every group is the simulator's, whatever backend it names.",
        ),
        Patch(
            "torch.distributed.distributed_c10d.rendezvous",
            by(distributed.rendezvous),
            "Ranks meet in the simulator, whatever address they name.",
        ),
        Patch(
            f"{groups}._get_split_source",
            by(lambda *arguments: None),
            "It would give one of our backends to C++.",
        ),
        Patch(
            f"{groups}._maybe_attach_flight_recorder",
            by(lambda *arguments: None),
            "It would look for a backend that is written in C++.",
            may_be_missing=True,
        ),
        Patch(
            f"{groups}._set_pg_timeout",
            by(distributed.set_timeout),
            "In PyTorch 2.10 it passes over any backend that is not written in C++.",
        ),
        Patch(
            f"{groups}.batch_isend_irecv",
            distributed.batching,
            "PyTorch 2.10 makes no batch on a group that is written in Python.",
        ),
        Patch(
            f"torch.distributed.constants.default_pg_nccl_timeout {groups}.default_pg_nccl_timeout",
            by(options.NCCL_TIMEOUT),
            "A build without NCCL does not know it.",
        ),
        Patch("torch.distributed.TCPStore", by(store.TCPStore), "No port may be opened."),
        Patch(
            "torch.distributed.FileStore",
            by(store.FileStore),
            "It would wait in real time for a rank that is not running.",
        ),
        Patch(
            "torch.distributed.rpc.init_rpc",
            by(refusing("torch.distributed.rpc")),
            "It would wait in real time for a rank that is not running.",
        ),
        Patch(
            "torch.distributed.ProcessGroupGloo.__init__",
            by(refusing("ProcessGroupGloo(); use new_group")),
            "It would wait in real time for a rank that is not running.",
            applies=dist.is_gloo_available(),
        ),
        Patch(
            "torch.distributed.ProcessGroupNCCL.__init__",
            by(refusing("ProcessGroupNCCL(); use new_group")),
            "It would wait in real time for a rank that is not running.",
            applies=dist.is_nccl_available(),
        ),
        # Futures.
        Patch(
            "torch._C.Future.wait",
            work.completing_futures_first,
            "No other thread would complete the future of a call.",
        ),
        Patch(
            "torch._C.Future.done",
            work.polling_futures_first,
            "A loop that polls a future has to let the other ranks run.",
        ),
        Patch(
            f"{ddp}._register_builtin_comm_hook",
            by(distributed.register_python_comm_hook),
            "DDP's hooks in C++ cannot read the future of a group that is written in Python.",
        ),
        # Time.
        Patch(
            "time.sleep",
            # Like a built-in function, a `staticmethod` does not get `self` when a class holds it.
            by(staticmethod(clock.sleep)),
            "A rank that polls for another's file has to let the other run.",
        ),
        Patch(
            "time.time time.monotonic time.perf_counter",
            clock.advanced(float),
            "A program has to see its sleeps and its kernels on the clock.",
        ),
        Patch(
            "time.time_ns time.monotonic_ns time.perf_counter_ns",
            clock.advanced(lambda seconds: round(seconds * 1e9)),
            "They have to agree with the clocks in seconds.",
        ),
    ]


def with_private_names_of_group(group: Class) -> Class:
    """Gives our process group's members the other names under which PyTorch looks for them."""
    for theirs, ours in {
        "_device_types": "known_devices",
        "_end_coalescing": "end_batch",
        "_get_backend": "get_backend",
        "_get_backend_name": "name",
        "_get_sequence_number_for_group": "refuse_sequence_number",
        "_set_group_desc": "setGroupDesc",
        "_set_group_name": "setGroupName",
        "_set_sequence_number_for_group": "ignore_sequence_number",
        "_start_coalescing": "begin_batch",
        # PyTorch 2.13 renamed the rest.
        "_allgather_base": "all_gather_single",
        "_reduce_scatter_base": "reduce_scatter_single",
        "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
        "alltoall_base": "all_to_all_single",
        "gather_into_tensor": "gather_single",
        "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
    }.items():
        setattr(group, theirs, getattr(group, ours))
    return group


def with_private_names_of_backend(backend: Class) -> Class:
    for theirs, ours in {
        "_set_default_timeout": "set_timeout",
        "_set_sequence_number_for_group": "ignore_sequence_number",
    }.items():
        # Subclasses may have their own.
        setattr(backend, theirs, property(operator.attrgetter(ours)))
    setattr(backend, "_supports_time_estimate", False)  # noqa: B010
    return backend


def with_private_names_of_work(work: Class) -> Class:
    setattr(work, "_source_rank", vars(work)["source_rank"])  # noqa: B010
    return work


def record_backend(group: Any, backend: str, configuration: str, store: Any) -> None:
    """Decides what `get_backend` and `get_backend_config` say of a group."""
    c10d._world.pg_map[group] = (backend, store)
    c10d._world.pg_backend_config[group] = configuration


def record_timeout(options: Any, timeout: timedelta) -> None:
    options._timeout = timeout


def provide_nccl(process_group_nccl: type) -> None:
    """Adds the names that a build without NCCL lacks, and that programs for GPUs use."""
    bindings = torch._C._distributed_c10d
    for module in (dist, c10d, bindings):
        vars(module).setdefault("ProcessGroupNCCL", process_group_nccl)
    # PyTorch logs NCCL's version with every error of a call, and with every checkpoint.
    vars(torch._C).setdefault("_nccl_version", lambda: 2 << 32 | 27 << 16 | 5)
    vars(torch._C).setdefault("_nccl_version_suffix", bytes)
    # With TORCH_DISTRIBUTED_DEBUG=DETAIL, PyTorch logs this of each object that it sends.
    bindings._hash_tensors = lambda tensors: hash(tuple(tuple(each.tolist()) for each in tensors))


def is_nccl2_the_default() -> bool:
    """Whether "nccl" means PyTorch's newer backend, which always has a `device_id`."""
    is_asked_for = os.environ.get("TORCH_DIST_USE_NCCL2") == "1"
    return hasattr(c10d, "_use_nccl2_override") or (
        is_asked_for and hasattr(c10d, "_create_nccl2_process_group")
    )


def check_batch(operations: Any) -> None:
    c10d._check_p2p_op_list(operations)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_at_end_of_backward() -> bool:
    return is_in_backward() and torch._C._current_autograd_node() is None


def at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def without_wrapper(tensor: Any) -> Any:
    """The result of a functional collective is wrapped until it is first used."""
    return tensor.trigger_wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor
