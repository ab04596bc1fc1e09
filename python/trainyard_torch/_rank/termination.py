"""SIGTERM for a rank that is left when another has failed."""

import os
import signal
import threading
from typing import Any

from .._channel import Channel
from .._protocol import Setup, Survived, Terminate
from . import scheduler, threads
from .shared_memory import SharedMemory
from .timeline import host

# The real seconds that a handler gets in the main thread, if another thread has heard the host.
_HANDLING_TIME = 30.0


class HostChannel(Channel):
    """The rank raises the signal itself, as a handler that had interrupted a read from the host
    could make no call and could not sleep."""

    def __init__(self, descriptor: int, setup: Setup, memory: SharedMemory) -> None:
        super().__init__(descriptor)
        self._setup = setup
        self._memory = memory

    def receive(self) -> Any:
        while isinstance(message := super().receive(), Terminate):
            self._terminate()
            self.send(Survived())
        return message

    def _terminate(self) -> None:
        # The rank's scheduler is in the middle of a hand-over, so the handler gets another.
        waiting = scheduler.current()
        scheduler.active = scheduler.Scheduler(self._setup, self, self._memory)
        scheduler.active.now = waiting.now
        scheduler.active.slept = waiting.slept
        scheduler.active.is_cut_off = True
        host.time = max(host.time, waiting.now)
        try:
            # torchrun signals the whole group of processes.
            os.killpg(0, signal.SIGTERM)
            # This changes nothing, but runs the handler now. In the fork of a thread, Python 3.13
            # would leave it until some later system call.
            signal.pthread_sigmask(signal.SIG_BLOCK, [])
            if threading.current_thread() is not threading.main_thread():
                threads.others_come_to_rest(within=_HANDLING_TIME)
        finally:
            scheduler.flush_output()
            scheduler.active = waiting
