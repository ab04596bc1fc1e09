"""What PyTorch expects of a process group besides its collectives."""

import itertools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from . import gpu, node, scheduler
from .backends import nccl
from .backends.base import Backend
from .backends.gloo import Gloo
from .backends.world import World

# The name under which PyTorch knows our group.
BACKEND = "trainyard"

_RULES: dict[str, type[Backend]] = {"gloo": Gloo} | dict.fromkeys(nccl.NAMES, nccl.Nccl)


def backends_by_device(asked: str) -> dict[str, str]:
    """Reads `"nccl"` or `"cpu:gloo,cuda:nccl"`. Without GPUs, the CPU stands in for one."""
    if ":" in asked:
        pairs = [pair.split(":") for pair in asked.lower().split(",")]
        if any(len(pair) != 2 for pair in pairs):
            raise ValueError(
                f"Invalid device:backend pairing in {asked!r}, as 'cpu:gloo,cuda:nccl'"
            )
        names = {device: name for device, name in pairs}
    elif asked in nccl.NAMES:
        names = {"cuda": asked}
    else:
        names = {"cpu": asked, "cuda": asked}
    if node.current().gpu_count:
        return names
    return {"cpu": names.get("cpu") or next(iter(names.values()))}


def type_of(device: Any) -> str:
    return gpu.to_cuda(torch.device(device)).type


class GroupIdentity(dist.ProcessGroup):
    """As in C++, a group passes each call on to its backend for the tensors' device."""

    # This hides the property of C++, which takes only real devices.
    bound_device_id: Any = None

    def __init__(self, store: Any, rank: int, size: int, name: str) -> None:
        super().__init__(rank, size)
        self._name = name
        self._description = ""
        self._store = store
        self._backends: dict[str, Backend] = {}
        self._splits = itertools.count()

    def open(
        self,
        members: Sequence[int],
        names: dict[str, str],
        timeout: timedelta,
        options: Any,
        device: Any,
    ) -> None:
        """Makes a backend for each type of device in `names`. No `members` stand for all ranks.

        This comes after PyTorch has made the group, as it attaches hooks for C++ backends to any
        group that has a device.
        """
        device = device or nccl.implied_device(names.values())
        made: dict[str, Backend] = {}
        for name in dict.fromkeys(names.values()):
            world = World(members, self._name, name)
            backend = _RULES.get(name, Backend)(world, timeout, options)
            if members or made:
                world.separate(backend.timeout if backend.connects_at_once or device else None)
            if device:
                backend.bind(device.index)
            made[name] = backend
        self._backends = {device_type: made[name] for device_type, name in names.items()}
        self.bound_device_id = device

    @property
    def known_devices(self) -> list[torch.device]:
        return [torch.device(device_type) for device_type in self._backends]

    def get_backend(self, device: Any) -> Backend:
        return self.backend_for(type_of(device))

    def backend_for(self, device_type: str) -> Backend:
        if not node.current().gpu_count:
            device_type = "cpu"
        if device_type not in self._backends:
            raise RuntimeError(f"No backend type associated with device type {device_type}")
        return self._backends[device_type]

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta,
        opts: Any = None,
        group_name: str = "",
        group_desc: str | None = None,
        device_types: Sequence[Any] | None = None,
    ) -> "GroupIdentity | None":
        """All ranks of this group take part. Those that are not among `ranks` get no group."""
        members = self._main_backend().world.info.members
        if not all(0 <= rank < len(members) for rank in ranks):
            raise ValueError(f"split_group was given {list(ranks)} of {len(members)} ranks")
        self.meet_to_split("split_group")
        if self.rank() not in ranks:
            return None
        kept = [type_of(each) for each in device_types] if device_types else self._backends
        store = dist.PrefixStore(f"{group_name}/", self._store)
        child = type(self)(store, list(ranks).index(self.rank()), len(ranks), group_name)
        child.setGroupDesc(group_desc or f"{self._description}:split")
        names = {device_type: self._backends[device_type].name() for device_type in kept}
        child.open([members[rank] for rank in ranks], names, timeout, opts, self.bound_device_id)
        return child

    def meet_to_split(self, title: str) -> None:
        backend = self._main_backend()
        info = backend.world.info
        call = scheduler.current().describe("group", title, title=title, group=info)
        store = backend.world.store(f"split {next(self._splits)}")
        store.meet(len(info.present), call._replace(connects_for="group"), backend.timeout)

    def set_timeout(self, timeout: timedelta) -> None:
        for backend in self._backends.values():
            backend.set_timeout(timeout)

    def shutdown(self) -> None:
        for backend in self._backends.values():
            backend.shutdown()

    def abort(self) -> None:
        for backend in self._backends.values():
            backend.abort()

    def name(self) -> str:
        return self._main_backend().name()

    def getBackendName(self) -> str:
        """C++ asks this, and would look for its own backend behind a name that it knows."""
        return BACKEND

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Any:
        return self._store

    def refuse_sequence_number(self) -> int:
        raise NotImplementedError("trainyard does not support sequence numbers of a process group")

    def ignore_sequence_number(self) -> None:
        pass

    def _main_backend(self) -> Backend:
        return self._backends.get("cuda") or next(iter(self._backends.values()))

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)
