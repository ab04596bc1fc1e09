"""All that a rank replaces in PyTorch and CPython, and all the private names that it relies on.

A new version of either breaks this file first. `tests/test_patches.py` checks that each target
exists, and that no other file replaces anything or uses a private name.
"""

import atexit
import functools
import multiprocessing.process
import multiprocessing.util
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.fsdp  # The caller imports this target once, and so no run has to.
from torch.distributed import distributed_c10d as c10d
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from .patching import Patch, by

# The versions of PyTorch on which the tests have been run.
TESTED_VERSIONS = ("2.10", "2.14", "2.16")

Class = TypeVar("Class", bound=type)

# This is the original, which does not poll.
is_future_done = torch._C.Future.done


def table(fakes_cuda: bool) -> list[Patch]:
    # These modules use the functions below, so they cannot be imported before those exist.
    from . import clock, distributed, fake_cuda, process, store, sync_batch_norm, work
    from .fake_cuda import answering, for_user, rewriting

    for_gpus = functools.partial(Patch, applies=fakes_cuda)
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
        Patch("torch.distributed.TCPStore", by(store.TCPStore), "No port may be opened."),
        Patch(
            "torch.distributed.FileStore",
            by(store.FileStore),
            "It would wait in real time for a rank that is not running.",
        ),
        Patch(
            "torch.distributed.rpc.init_rpc",
            by(distributed.unsupported("torch.distributed.rpc")),
            "It would wait in real time for a rank that is not running.",
        ),
        Patch(
            "torch.distributed.ProcessGroupGloo.__init__",
            by(distributed.unsupported("ProcessGroupGloo(); use new_group")),
            "It would wait in real time for a rank that is not running.",
            applies=dist.is_gloo_available(),
        ),
        Patch(
            "torch.distributed.ProcessGroupNCCL.__init__",
            by(distributed.unsupported("ProcessGroupNCCL(); use new_group")),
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
        # Time and the process.
        Patch(
            "time.sleep",
            # Like a built-in function, a `staticmethod` does not get `self` when a class holds it.
            by(staticmethod(clock.sleep)),
            "A rank that polls for another's file has to let the other run.",
        ),
        Patch(
            "time.time time.monotonic time.perf_counter",
            clock.advanced(float),
            "A loop that sleeps until a deadline has to see its sleeps on the clock.",
        ),
        Patch(
            "time.time_ns time.monotonic_ns time.perf_counter_ns",
            clock.advanced(lambda seconds: round(seconds * 1e9)),
            "They have to agree with the clocks in seconds.",
        ),
        Patch(
            "warnings.showwarning",
            by(process.show_warning),
            "pytest collects warnings in a list, which nobody would read in a rank.",
        ),
        Patch(
            "weakref.finalize._registered_with_atexit",
            by(False),
            "The caller's `atexit` functions are dropped, so the next finalizer registers anew.",
        ),
        # What the user's code is told about GPUs.
        for_gpus(
            "torch.cuda.is_available torch.accelerator.is_available",
            answering(lambda: True, others=False),
            "The script takes its path for GPUs, and libraries take theirs for the CPU.",
        ),
        for_gpus(
            "torch.cuda.device_count torch.accelerator.device_count",
            answering(fake_cuda.device_count, others=0),
            "The script sees a GPU for each rank of its node, and libraries see none.",
        ),
        for_gpus(
            "torch.distributed.is_nccl_available torch.cuda.is_bf16_supported",
            answering(lambda: True),
            "Scripts choose their backend and their dtype by these.",
        ),
        for_gpus(
            "torch.accelerator.current_accelerator",
            answering(lambda: fake_cuda.CPU),
            "Scripts put their tensors on the device that it gives.",
        ),
        for_gpus(
            "torch.cuda.current_device torch.accelerator.current_device_index",
            answering(fake_cuda.current_device),
            "They give back what `set_device` was given.",
        ),
        for_gpus(
            "torch.cuda.get_device_name",
            answering(lambda: fake_cuda.PROPERTIES.name),
            "There is no driver to ask.",
        ),
        for_gpus(
            "torch.cuda.get_device_capability",
            answering(lambda: (fake_cuda.PROPERTIES.major, fake_cuda.PROPERTIES.minor)),
            "There is no driver to ask.",
        ),
        for_gpus(
            "torch.cuda.get_device_properties",
            answering(lambda: fake_cuda.PROPERTIES),
            "There is no driver to ask.",
        ),
        for_gpus(
            "torch.cuda.mem_get_info",
            answering(lambda: (fake_cuda.PROPERTIES.total_memory,) * 2),
            "Nothing counts a GPU's memory, so all of it is free.",
        ),
        for_gpus(
            "torch.cuda.memory_allocated torch.cuda.max_memory_allocated "
            "torch.cuda.memory_reserved torch.cuda.max_memory_reserved",
            answering(lambda: 0),
            "Nothing counts a GPU's memory.",
        ),
        for_gpus("torch.cuda.memory_summary", answering(str), "Nothing counts a GPU's memory."),
        # What is done to GPUs.
        for_gpus(
            "torch.cuda.set_device torch.accelerator.set_device_index",
            by(fake_cuda.set_device),
            "There is no GPU to choose, so the choice is only remembered.",
        ),
        for_gpus("torch.cuda.device", by(fake_cuda.Device), "There is no GPU to choose."),
        for_gpus(
            "torch.cuda.synchronize torch.accelerator.synchronize",
            by(lambda device=None: work.wait_for_all()),
            "On a GPU, these wait for the rank's asynchronous calls too.",
        ),
        for_gpus(
            "torch.cuda.init torch.cuda.empty_cache torch.cuda.reset_peak_memory_stats "
            "torch.cuda.reset_max_memory_allocated torch.cuda.set_per_process_memory_fraction "
            "torch.cuda.nvtx.range_push torch.cuda.nvtx.range_pop torch.cuda.nvtx.mark",
            by(fake_cuda.nothing),
            "They would reach the driver, and have no effect on values.",
        ),
        # Streams and events.
        for_gpus("torch.cuda.Event", by(fake_cuda.Event), "A kernel has ended when it returns."),
        for_gpus("torch.cuda.Stream", by(fake_cuda.Stream), "A kernel has ended when it returns."),
        for_gpus("torch.cuda.stream", by(fake_cuda.on_stream), "All streams are the same."),
        for_gpus(
            "torch.cuda.current_stream torch.cuda.default_stream",
            answering(fake_cuda.Stream),
            "All streams are the same.",
        ),
        # Generators.
        for_gpus("torch.Generator", by(fake_cuda.Generator), "It takes a device."),
        for_gpus(
            "torch.cuda.manual_seed torch.cuda.manual_seed_all",
            for_user(fake_cuda.manual_seed, others=None),
            "The CPU's generator is the GPU's. `torch.manual_seed` calls these, and has seeded it.",
        ),
        for_gpus(
            "torch.cuda.get_rng_state",
            by(lambda device=None: torch.get_rng_state()),
            "The CPU's generator is the GPU's.",
        ),
        for_gpus(
            "torch.cuda.get_rng_state_all",
            answering(lambda: [torch.get_rng_state()]),
            "The CPU's generator is the GPU's.",
        ),
        for_gpus(
            "torch.cuda.set_rng_state",
            by(lambda new_state, device=None: torch.set_rng_state(new_state)),
            "The CPU's generator is the GPU's.",
        ),
        for_gpus(
            "torch.cuda.set_rng_state_all",
            by(lambda new_states: torch.set_rng_state(list(new_states)[0])),
            "The CPU's generator is the GPU's.",
        ),
        # Where the mode that rewrites devices would be off.
        for_gpus(
            "threading.Thread.start",
            fake_cuda.starting_in_mode,
            "A mode holds only in the thread that has entered it.",
        ),
        for_gpus(
            "torch.autograd._engine_run_backward",
            fake_cuda.in_mode,
            "A mode is off inside the calls that it passes on, and this runs the user's hooks.",
        ),
        # Arguments that the mode does not see, or sees too late.
        for_gpus(
            "torch.utils._device.DeviceContext.__init__",
            rewriting(fake_cuda.converted("device")),
            "It is behind `torch.set_default_device` and `with torch.device(...)`.",
        ),
        for_gpus(
            f"{ddp}.__init__",
            rewriting(fake_cuda.without("device_ids", "output_device")),
            "DDP refuses GPUs for a model on the CPU.",
        ),
        for_gpus(
            "torch.distributed.fsdp.FullyShardedDataParallel.__init__",
            rewriting(lambda given: given.update(device_id=fake_cuda.CPU)),
            "FSDP runs on the CPU only if it is told to.",
        ),
        for_gpus(
            "torch.distributed.init_process_group torch.distributed.barrier",
            rewriting(fake_cuda.without("device_id", "device_ids")),
            "They check that the GPU exists.",
        ),
        for_gpus(
            "torch.distributed.device_mesh.init_device_mesh torch.distributed.DeviceMesh.__init__",
            rewriting(fake_cuda.converted("device_type")),
            "A mesh decides where DTensors are.",
        ),
        for_gpus(
            "torch.amp.GradScaler.__init__",
            rewriting(fake_cuda.converted("device", "cuda")),
            "A scaler for CUDA turns itself off without it.",
        ),
        for_gpus(
            "torch.autocast.__init__",
            rewriting(fake_cuda.autocast_on_cpu),
            "Autocast for CUDA leaves tensors on the CPU alone.",
        ),
        for_gpus(
            "torch.utils.data.DataLoader.__init__",
            rewriting(fake_cuda.without("pin_memory", "pin_memory_device")),
            "Pinned memory needs a driver.",
        ),
        for_gpus(
            "torch.nn.Module.to",
            rewriting(fake_cuda.first_on_cpu),
            "It parses its device before any tensor sees it.",
        ),
        for_gpus(
            "torch.load",
            rewriting(fake_cuda.load_on_cpu),
            "Both `map_location` and the file may name a GPU.",
        ),
        # SyncBatchNorm.
        for_gpus(
            "torch.nn.SyncBatchNorm.forward",
            by(sync_batch_norm.forward),
            "PyTorch has its kernels only for GPUs.",
        ),
        for_gpus(
            f"{ddp}._passing_sync_batchnorm_handle",
            by(fake_cuda.nothing),
            "It refuses a SyncBatchNorm on the CPU.",
        ),
    ]


def with_private_names_of_group(group: Class) -> Class:
    """Gives our process group's members the other names under which PyTorch looks for them."""
    for theirs, ours in {
        "_device_types": "known_devices",
        "_end_coalescing": "end_batch",
        "_get_backend": "get_backend",
        "_get_backend_name": "getBackendName",
        "_get_sequence_number_for_group": "refuse_sequence_number",
        "_set_group_desc": "setGroupDesc",
        "_set_group_name": "setGroupName",
        "_set_sequence_number_for_group": "ignore_sequence_number",
        "_start_coalescing": "begin_batch",
        "_supports_time_estimate": "estimates_time",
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


def with_private_names_of_work(work: Class) -> Class:
    setattr(work, "_source_rank", vars(work)["source_rank"])  # noqa: B010
    return work


def record_backend(group: Any, backend: str, configuration: str, store: Any) -> None:
    """Decides what `get_backend` and `get_backend_config` say of a group."""
    c10d._world.pg_map[group] = (backend, store)
    c10d._world.pg_backend_config[group] = configuration


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_at_end_of_backward() -> bool:
    return is_in_backward() and torch._C._current_autograd_node() is None


def at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def without_wrapper(tensor: Any) -> Any:
    """The result of a functional collective is wrapped until it is first used."""
    return tensor.trigger_wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def forget_exit_functions() -> None:
    """Leaves only those that a new interpreter has once it has imported `multiprocessing`."""
    atexit._clear()
    for finalizer in list(vars(weakref.finalize)["_registry"]):
        finalizer.atexit = False
    vars(multiprocessing.process)["_children"].clear()
    vars(multiprocessing.util)["_finalizer_registry"].clear()
    atexit.register(vars(multiprocessing.util)["_exit_function"])


def configure_multiprocessing(**settings: object) -> None:
    vars(multiprocessing.current_process())["_config"].update(settings)


def join_threads_and_run_exit_functions() -> None:
    vars(threading)["_shutdown"]()
    atexit._run_exitfuncs()
