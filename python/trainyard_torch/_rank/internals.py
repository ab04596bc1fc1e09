"""All that relies on private names of PyTorch. A new version of it breaks this file first."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.utils._device
from torch.distributed import distributed_c10d as c10d
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from .patches import Patches

# The versions on which the tests have been run.
TESTED_VERSIONS = ("2.10", "2.14", "2.16")

BACKEND = "trainyard"

Class = TypeVar("Class", bound=type)


class PythonProcessGroup(dist.ProcessGroup):
    """What PyTorch expects of a process group besides its collectives.

    A group in C++ passes its calls on to a backend. This one is its own backend.
    """

    supports_coalescing = supports_splitting = _supports_time_estimate = False

    def __init__(self, options: Any) -> None:
        super().__init__(options.group_rank, options.group_size)
        self._name, self._description = options.group_id, ""
        self._store = options.store
        # While a group is being made, PyTorch attaches hooks for C++ backends to any that has a
        # device. So `use_group_for_every_backend` names the device afterwards.
        self._devices: list[torch.device] = []

    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_backend(self, device: object) -> "PythonProcessGroup":
        return self

    def get_group_store(self) -> Any:
        return self._store

    def _get_sequence_number_for_group(self) -> int:
        raise NotImplementedError("trainyard does not support sequence numbers of a process group")

    def _set_sequence_number_for_group(self) -> None:
        pass

    name = _get_backend_name = getBackendName
    _set_group_name, _set_group_desc, _get_backend = setGroupName, setGroupDesc, get_backend
    group_name, group_desc = property(getGroupName), property(getGroupDesc)
    _device_types = property(lambda self: self._devices)


def with_older_method_names(group: Class) -> Class:
    """PyTorch 2.13 renamed these."""
    for old, new in {
        "_allgather_base": "all_gather_single",
        "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
        "gather_into_tensor": "gather_single",
        "_reduce_scatter_base": "reduce_scatter_single",
        "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
        "alltoall_base": "all_to_all_single",
    }.items():
        setattr(group, old, getattr(group, new))
    return group


def hidden_from_dynamo(cls: Class) -> Class:
    """Or `torch.compile` would trace into the methods."""
    for name, method in list(vars(cls).items()):
        if inspect.isfunction(method) and not name.startswith("__"):
            setattr(cls, name, torch.compiler.disable(method))
    return cls


def use_group_for_every_backend(
    patches: Patches, group: type, check_default: Callable[[int, int], tuple[int, int]]
) -> None:
    """`check_default` maps the rank and size asked for the default group to the true ones."""
    dist.Backend.register_backend(BACKEND, group, extended_api=True, devices=["cpu"])
    original = c10d._new_process_group_helper

    def new_group(
        size: int, rank: int, members: list[int], backend: str, *args: Any, **kwargs: Any
    ) -> Any:
        if not members:
            rank, size = check_default(rank, size)
        kwargs["device_id"] = None
        made, store = original(size, rank, members, dist.Backend(BACKEND), *args, **kwargs)
        if isinstance(made, PythonProcessGroup):
            made._devices = [torch.device("cpu")]
            # Programs branch on `get_backend()`, so it says what they asked for.
            asked = dist.Backend("gloo" if backend == "undefined" else backend)
            c10d._world.pg_map[made] = (asked, store)
            c10d._world.pg_backend_config[made] = asked if ":" in asked else f"cpu:{asked}"
        return made, store

    patches.replace(c10d, "_new_process_group_helper", new_group)


def replace_rendezvous(patches: Patches, handler: Callable[..., Any]) -> None:
    patches.replace(c10d, "rendezvous", handler)


def before_future_methods(
    wait: Callable[[Callable[[], bool]], None], poll: Callable[[], None]
) -> None:
    """Has `Future.wait` call `wait` with a test for the future's end, and `Future.done` `poll`."""
    future = torch._C.Future
    real_wait, real_done = future.wait, future.done

    def waiting(self: Any) -> Any:
        wait(lambda: real_done(self))
        return real_wait(self)

    def polling(self: Any) -> bool:
        if not real_done(self):
            poll()
        return real_done(self)

    future.wait, future.done = torch.compiler.disable(waiting), torch.compiler.disable(polling)


def use_python_comm_hooks() -> None:
    """DDP's hooks in C++ cannot read the future of a Python group. These compute the same."""
    hooks = {
        "ALLREDUCE": default_hooks.allreduce_hook,
        "FP16_COMPRESS": default_hooks.fp16_compress_hook,
    }

    def register(model: Any, kind: Any) -> None:
        model.register_comm_hook(model.process_group, hooks[kind.name])

    torch.nn.parallel.DistributedDataParallel._register_builtin_comm_hook = register


def start_autograd() -> None:
    """Has autograd count the devices now, while there are none.

    In a build for CUDA without a GPU, the first fake tensor, as `torch.compile` and DTensor make
    them, leaves eight fake devices behind. Autograd would start a thread for each, which can abort.
    """
    if torch.version.cuda:
        with contextlib.suppress(RuntimeError):  # The program's own backward pass will say why.
            torch.zeros((), requires_grad=True).backward()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_at_end_of_backward() -> bool:
    return is_in_backward() and torch._C._current_autograd_node() is None


def at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def without_wrapper(tensor: Any) -> Any:
    """The result of a functional collective is wrapped until it is first used."""
    return tensor.trigger_wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Whether it is a subclass that may have no memory of its own, as a DTensor or a fake one."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def around_backward(patches: Patches, wrap: Callable[[Any], Any]) -> None:
    patches.replace(
        torch.autograd, "_engine_run_backward", wrap(torch.autograd._engine_run_backward)
    )


def allow_sync_batch_norm_on_processor() -> None:
    torch.nn.parallel.DistributedDataParallel._passing_sync_batchnorm_handle = lambda *_: None


def convert_default_devices(convert: Callable[[Any], Any]) -> None:
    """Covers `torch.set_default_device` and `with torch.device(...)`."""
    context = torch.utils._device.DeviceContext
    original = context.__init__
    context.__init__ = lambda self, device: original(self, convert(device))
