"""What PyTorch expects of a process group besides its collectives."""

from typing import Any

import torch
import torch.distributed as dist

BACKEND = "trainyard"


class GroupIdentity(dist.ProcessGroup):
    """A group in C++ passes its calls on to a backend. This one is its own backend."""

    supports_coalescing = supports_splitting = estimates_time = False

    def __init__(self, options: Any) -> None:
        super().__init__(options.group_rank, options.group_size)
        self._name = options.group_id
        self._description = ""
        self._store = options.store
        self._devices: list[torch.device] = []

    def name_device(self) -> None:
        """This comes after the group has been made.

        Until then, PyTorch attaches hooks for C++ backends to any group that has a device.
        """
        self._devices = [torch.device("cpu")]

    @property
    def known_devices(self) -> list[torch.device]:
        return self._devices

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

    def get_backend(self, device: object) -> "GroupIdentity":
        return self

    def get_group_store(self) -> Any:
        return self._store

    def refuse_sequence_number(self) -> int:
        raise NotImplementedError("trainyard does not support sequence numbers of a process group")

    def ignore_sequence_number(self) -> None:
        pass

    name = getBackendName
    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)
