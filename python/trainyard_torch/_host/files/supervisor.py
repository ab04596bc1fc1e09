"""Takes the system calls that the ranks' filters have stopped, and answers them."""

import contextlib
import ctypes
import errno
import fcntl
import os
import select
import struct
import threading
from collections.abc import Callable
from pathlib import Path

from ... import _syscalls as syscalls

# The requests of `ioctl` on a listener, and the layouts of their arguments, from linux/seccomp.h.
_RECEIVE, _SEND, _ADD_DESCRIPTOR, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
_NOTIFICATION = struct.Struct("QIIiIQ6q")
_RESPONSE = struct.Struct("QqiI")
_DESCRIPTOR = struct.Struct("QIIII")
_CONTINUE = _WAKE_ON_THIS_CPU = 1
_AND_ANSWER_WITH_IT = 2
_LONGEST_PATH = 4096
_LONGEST_BUFFER = 1 << 16


class Request:
    """A system call, whose thread is blocked until one of the last four methods answers it."""

    def __init__(self, listener: int) -> None:
        data = bytearray(_NOTIFICATION.size)
        fcntl.ioctl(listener, _RECEIVE, data)
        self._id, self.thread, _, self._number, _, _, *self._values = _NOTIFICATION.unpack(data)
        self._listener = listener
        self.syscall = syscalls.BY_NUMBER[self._number]

    def has(self, role: str) -> bool:
        return role in self.syscall.arguments

    def value(self, role: str, default: int = 0) -> int:
        """That of an argument of type `int` has only 32 bits that count."""
        if not self.has(role):
            return default
        value = self._values[self.syscall.arguments.index(role)]
        is_long = role.startswith(("path", "text", "size", "in", "out"))
        return value if is_long else ctypes.c_int(value).value

    def text(self, role: str) -> str:
        text, end, _ = self.read(self.value(role), _LONGEST_PATH).partition(b"\0")
        if not end:
            raise OSError(errno.ENAMETOOLONG, "")
        return os.fsdecode(text)

    def mode(self) -> int:
        """The rights of what the call creates, under the thread's own umask."""
        status = Path(f"/proc/{self.thread}/status").read_bytes()
        return self.value("mode") & 0o7777 & ~int(status.partition(b"\nUmask:")[2].split()[0], 8)

    def read(self, address: int, length: int) -> bytes:
        """It gives fewer bytes if the memory ends."""
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, length, address)
        except OSError:
            raise OSError(errno.EFAULT, "") from None
        finally:
            os.close(memory)

    def write(self, address: int, data: bytes) -> None:
        with open(f"/proc/{self.thread}/mem", "wb", buffering=0) as memory:
            os.pwrite(memory.fileno(), data, address)

    def repeat(self, path: str, descriptor: int = -1) -> int:
        """Makes the same call here, on another file, and copies its results to the thread."""
        arguments: list[object] = []
        outputs = []
        own = {"at": syscalls.AT_FDCWD, "path": os.fsencode(path), "fd": descriptor}
        own["size"] = size = min(self.value("size"), _LONGEST_BUFFER)
        for role, value in zip(self.syscall.arguments, self._values, strict=False):
            direction, _, kind = role.partition(":")
            length = syscalls.LENGTHS.get(kind, size)
            if role == "text":
                arguments.append(os.fsencode(self.text(role)))
            elif direction == "in" and value:
                arguments.append(self.read(value, length))
            elif direction == "out" and value:
                arguments.append(buffer := ctypes.create_string_buffer(length))
                outputs.append((value, buffer, bool(kind)))
            else:
                arguments.append(own.get(role, value))
        result = syscalls.invoke(self._number, *arguments)
        for address, buffer, is_whole in outputs:
            self.write(address, buffer.raw if is_whole else buffer.raw[:result])
        return result

    def signal(self, number: int) -> None:
        """The thread gets it when the call returns."""
        syscalls.invoke(syscalls.NUMBERS["tkill"], self.thread, number)

    def proceed(self) -> None:
        """The kernel makes the call as it is."""
        self._respond(0, 0, _CONTINUE)

    def answer(self, result: int = 0) -> None:
        self._respond(result, 0, 0)

    def fail(self, code: int) -> None:
        self._respond(0, -code, 0)

    def give(self, descriptor: int, closes_on_exec: bool) -> int:
        """Gives the number that the file has in the thread."""
        flags = os.O_CLOEXEC if closes_on_exec else 0
        data = _DESCRIPTOR.pack(self._id, _AND_ANSWER_WITH_IT, descriptor, 0, flags)
        return fcntl.ioctl(self._listener, _ADD_DESCRIPTOR, bytearray(data))

    def _respond(self, result: int, error: int, flags: int) -> None:
        # The thread may have been killed.
        with contextlib.suppress(OSError):
            fcntl.ioctl(self._listener, _SEND, _RESPONSE.pack(self._id, result, error, flags))


class Supervisor:
    """A thread of its own, as the children and threads of a rank run even while that does not."""

    def __init__(self) -> None:
        self._servers: dict[int, Callable[[Request], None]] = {}
        self._poll = select.epoll()
        self._stop = os.eventfd(0)
        self._poll.register(self._stop, select.EPOLLIN)
        self._thread = threading.Thread(target=self._run, name="trainyard files", daemon=True)
        self._thread.start()

    def add(self, listener: int, serve: Callable[[Request], None]) -> None:
        """`serve` must answer each request, and must not raise."""
        # Only Linux 6.6 and later have this, which makes each request faster.
        with contextlib.suppress(OSError):
            fcntl.ioctl(listener, _SET_FLAGS, _WAKE_ON_THIS_CPU)
        self._servers[listener] = serve
        self._poll.register(listener, select.EPOLLIN)

    def close(self) -> None:
        os.eventfd_write(self._stop, 1)
        self._thread.join()
        self._poll.close()
        for descriptor in (self._stop, *self._servers):
            os.close(descriptor)

    def _run(self) -> None:
        while True:
            for descriptor, events in self._poll.poll():
                if descriptor == self._stop:
                    return
                if not events & select.EPOLLIN:
                    self._poll.unregister(descriptor)
                    continue
                try:
                    request = Request(descriptor)
                except OSError:
                    continue  # A signal has taken its thread away.
                self._servers[descriptor](request)
