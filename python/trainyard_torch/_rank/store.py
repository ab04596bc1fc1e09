"""The key-value stores that ranks share. The host keeps their contents, and no port is opened."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .._protocol import Call, StoreRequest, Timeout
from . import scheduler
from .pending import Pending

Value = str | bytes

# The port that a store has which was asked to choose one. Each rank counts from here.
_FIRST_FREE_PORT = 49152

# C++ keeps only its own half of a store alive, so those that it may hold are kept here.
_kept: list["SharedStore"] = []


class SharedStore(dist.Store):
    """Stores with the same name have the same contents."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name
        self._answers: dict[str, Any] = {}

    def kept(self) -> "SharedStore":
        _kept.append(self)
        return self

    def set(self, key: str, value: Value) -> None:
        self._ask("set", key, value)

    def append(self, key: str, value: Value) -> None:
        self._ask("append", key, value)

    def multi_set(self, keys: Sequence[str], values: Sequence[Value]) -> None:
        self._ask("multi_set", keys, values)

    def delete_key(self, key: str) -> bool:
        return self._ask("delete_key", key)

    def add(self, key: str, value: int) -> int:
        return self._read("add", key, value) if value == 0 else self._ask("add", key, value)

    def compare_set(self, key: str, expected: Value, desired: Value) -> bytes:
        return self._read("compare_set", key, expected, desired)

    def get(self, key: str) -> bytes:
        while (value := self._read("get", key)) is None:
            self.wait([key])
        return value

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        return [self.get(key) for key in keys]

    def check(self, keys: Sequence[str]) -> bool:
        return self._read("check", keys)

    def num_keys(self) -> int:
        return self._read("num_keys")

    def list_keys(self) -> list[str]:
        return sorted(self._read("list_keys"))

    def queue_push(self, key: str, value: Value) -> None:
        self._ask("queue_push", key, value)

    def queue_pop(self, key: str, block: bool = True) -> bytes:
        while (value := self._ask("queue_pop", key)) is None:
            if not block:
                scheduler.current().poll()
                raise dist.QueueEmptyError("queue is empty")
            self.wait([key])
        return value

    def queue_len(self, key: str) -> int:
        return self._read("queue_len", key)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self._wait_for(key, self.timeout if timeout is None else timeout)

    def clone(self) -> "SharedStore":
        return self

    def has_extended_api(self) -> bool:
        return True

    def has(self, key: str) -> bool:
        return self._ask("check", [key])

    def meet(self, size: int, call: Call, timeout: Timeout | None) -> bool:
        """Waits until so many ranks have come, and says whether this one is the last.

        A diagnosis gives the `call` for the wait.
        """
        if self.add("ranks", 1) == size:
            self.set("all", "")
            return True
        rank = scheduler.current()
        pending = rank.submit(Pending(call._replace(verb="store", key=(self._name, "all"))))
        pending.timeout = timeout
        if not rank.wait([pending]):
            raise dist.DistStoreError(pending.expiry)
        return False

    def _wait_for(self, key: str, timeout: timedelta | None) -> None:
        if self.has(key):
            return
        rank = scheduler.current()
        pending = rank.start(
            "store",
            f"Store.wait({key!r})",
            key=(self._name, key),
            title="Store.wait",
            arguments=repr(key),
        )
        if not rank.wait([pending], timeout.total_seconds() if timeout else None):
            rank.cancel(pending)
            message = f"wait timeout after {timeout}, keys: {key}\n{pending.expiry}"
            raise dist.DistStoreError(message.rstrip())

    def _ask(self, method: str, *arguments: Any) -> Any:
        answer = scheduler.current().ask(StoreRequest(self._name, method, arguments))
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _read(self, method: str, *arguments: Any) -> Any:
        """A rank that gets the same answer again may be polling, so the others get a turn."""
        question, answer = repr((method, arguments)), self._ask(method, *arguments)
        if self._answers.get(question) == hash(repr(answer)):
            scheduler.current().poll()
            answer = self._ask(method, *arguments)
        self._answers[question] = hash(repr(answer))
        return answer


class TCPStore(SharedStore):
    """Stands for `torch.distributed.TCPStore`. Only the port tells stores apart."""

    libuvBackend = True

    def __init__(
        self,
        host_name: str,
        port: int,
        world_size: int | None = None,
        is_master: bool = False,
        timeout: timedelta = timedelta(seconds=300),
        *_how_to_connect: object,
        **_more: object,
    ) -> None:
        if port == 0:
            port = _FIRST_FREE_PORT + SharedStore("ports").add("taken", 1)
        super().__init__(f"port {port}")
        self.host, self.port = host_name, port
        self.kept().set_timeout(timeout)


class FileStore(SharedStore):
    """Stands for `torch.distributed.FileStore`, whose waits would never hand over."""

    def __init__(self, file_name: str, world_size: int = -1) -> None:
        super().__init__(f"file {file_name}")
        self.path = file_name
        self.kept()
