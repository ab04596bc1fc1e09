"""Pickled messages over a socket."""

import contextlib
import os
import pickle
import socket
from collections.abc import Iterable
from typing import Any


class Channel:
    """The two ends take turns, so no message ever waits in a buffer behind another.

    A tensor's bytes go straight between the socket and their object. The standard library's
    `Connection` would copy them several times.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._reader = open(descriptor, "rb")
        self._writer = open(descriptor, "wb", closefd=False)

    def send(self, message: object) -> None:
        """If the other end has gone, the next `receive` says so."""
        with contextlib.suppress(ConnectionError):
            pickle.dump(message, self._writer, protocol=5)
            self._writer.flush()

    def receive(self) -> Any:
        """Raises `EOFError` if the other end has gone."""
        try:
            return pickle.load(self._reader)
        except (ConnectionError, pickle.UnpicklingError):
            raise EOFError from None

    def send_descriptors(self, descriptors: Iterable[int]) -> None:
        """The other end must have read all that came before, or its buffer would swallow these."""
        with self._socket() as end:
            for descriptor in descriptors:
                socket.send_fds(end, [b"."], [descriptor])

    def receive_descriptors(self, count: int) -> list[int]:
        with self._socket() as end:
            return [each for _ in range(count) for each in socket.recv_fds(end, 1, 1)[1]]

    def _socket(self) -> socket.socket:
        end = socket.socket(fileno=os.dup(self.descriptor))
        # The program may have set a default timeout for all sockets.
        end.setblocking(True)
        return end

    def disown(self) -> None:
        """Lets go of the socket in a forked child, and sends nothing that is in the buffer."""
        with open(os.devnull, "r+b") as nothing:
            os.dup2(nothing.fileno(), self.descriptor, inheritable=False)

    def close(self) -> None:
        with contextlib.suppress(ConnectionError):
            self._writer.close()
        self._reader.close()
