"""The host's end of one rank's process."""

import contextlib
import functools
import os
import select
import socket
import time
from typing import Any

from .._channel import Channel
from .._frames import Frame, parse_frames
from .._protocol import DUMP_STACKS, Setup
from .folding import Lines
from .fork_server import ForkServer
from .output import Pipe
from .refusals import Refusals

_SAMPLING_TIME = 0.3


class RankProcess:
    """Without `lines`, its output is not shown."""

    def __init__(
        self,
        server: ForkServer,
        setup: Setup,
        memory: int,
        lines: Lines | None,
        refusals: Refusals,
    ) -> None:
        self._refusals = refusals
        self._server = server
        self._lines = lines
        self._status: int | None = None
        with contextlib.ExitStack() as near_ends, contextlib.ExitStack() as far_ends:
            near_end, far_end = socket.socketpair()
            far_ends.enter_context(far_end)
            self._channel = Channel(near_end.detach())
            near_ends.callback(self._channel.close)
            self._pipes = []
            for stream in ("stdout", "stderr"):
                pipe = Pipe(functools.partial(lines.print, setup.rank, stream) if lines else None)
                self._pipes.append(pipe)
                near_ends.callback(os.close, pipe.descriptor)
                far_ends.callback(os.close, pipe.far_end)
            outputs = [pipe.far_end for pipe in self._pipes]
            self._pid = server.start(setup, [far_end.fileno(), memory, *outputs])
            self._near_ends = near_ends.pop_all()
        self._poll = select.poll()
        self._poll.register(refusals.descriptor, select.POLLIN)
        for descriptor in (self._channel.descriptor, *(pipe.descriptor for pipe in self._pipes)):
            self._poll.register(descriptor, select.POLLIN)

    def send(self, message: object) -> None:
        self._channel.send(message)

    def receive(self, deadline: float) -> Any:
        """The next message. Raises `EOFError` if the process dies, or `TimeoutError`."""
        while True:
            left = deadline - time.monotonic()
            ready = dict(self._poll.poll(1000 * min(max(left, 0), 1)))
            if self._lines:
                self._lines.release_if_due()
            for pipe in self._pipes:
                if pipe.descriptor in ready and not pipe.pass_on():
                    self._poll.unregister(pipe.descriptor)
            if self._refusals.descriptor in ready:
                raise self._refusals.error()
            if self._channel.descriptor in ready:
                return self._channel.receive()
            if left <= 0:
                raise TimeoutError

    def receive_descriptors(self, count: int) -> list[int]:
        return self._channel.receive_descriptors(count)

    def is_busy(self) -> bool:
        """Whether it uses the CPU, and does not just wake now and then."""
        # This is how Linux numbers the CPU clock of another process.
        clock = ~self._pid << 3 | 2
        with contextlib.suppress(OSError):
            before = time.clock_gettime(clock)
            time.sleep(_SAMPLING_TIME)
            return time.clock_gettime(clock) - before > _SAMPLING_TIME / 20
        return False

    def stacks(self) -> list[list[Frame]]:
        """Where each thread is, innermost frame first. The process cannot go on after this."""
        os.kill(self._pid, DUMP_STACKS)
        text, poll = b"", select.poll()
        poll.register(self._channel.descriptor, select.POLLIN)
        while poll.poll(500 if text else 5000) and len(text) < 1 << 20:
            if not (more := os.read(self._channel.descriptor, 1 << 16)):
                break
            text += more
        return parse_stacks(text.decode("ascii", "ignore"))

    def last_errors(self) -> str:
        return "".join(self._pipes[1].last_lines)

    def stop(self) -> int:
        """Gives the exit status, or minus the signal that ended it."""
        if self._status is None:
            self._status = self._server.stop(self._pid)
            for pipe in self._pipes:
                pipe.pass_on()
                pipe.end_line()
        return self._status

    def close(self) -> None:
        self._near_ends.close()


def parse_stacks(text: str) -> list[list[Frame]]:
    """Reads what `faulthandler` writes, which escapes all that is not ASCII."""

    def unescaped(name: str) -> str:
        return name.encode("ascii", "ignore").decode("unicode_escape", "replace")

    stacks = [
        [Frame(unescaped(file), line, unescaped(name)) for file, line, name in frames]
        for frames in map(parse_frames, text.split("(most recent call first)")[1:])
    ]
    return [stack for stack in stacks if stack]
