"""Pickled messages over a socket."""

import contextlib
import os
import pickle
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

    def disown(self) -> None:
        """Lets go of the socket in a forked child, and sends nothing that is in the buffer."""
        with open(os.devnull, "r+b") as nothing:
            os.dup2(nothing.fileno(), self.descriptor, inheritable=False)

    def close(self) -> None:
        with contextlib.suppress(ConnectionError):
            self._writer.close()
        self._reader.close()
