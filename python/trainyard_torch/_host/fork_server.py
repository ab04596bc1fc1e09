"""The process that forks the ranks, and that ends them whatever becomes of the caller.

It is forked before the simulator's threads exist, so every rank starts from the same clean copy of
the caller, closures and imports included. When its socket closes, it kills all that descends from
it and removes the folder of the runs.

Forks share their hash seed. For another seed, the server first becomes a new interpreter.
"""

import contextlib
import gc
import os
import pickle
import signal
import socket
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from .._errors import Error
from .._protocol import Setup
from .._rank import main, preloading, process, scheduler
from .._reaping import reap, remove_openmps_file
from .._syscalls import adopt_orphans, die_with_parent
from .files.overlay import remove_tree

_MOST_BYTES = 1 << 16


class Fresh(NamedTuple):
    """A server that is a new interpreter, and whose ranks unpickle their function."""

    hash_seed: int
    fakes_cuda: bool
    is_dry: bool
    # The file that has the function.
    pickled: str


class ForkServer:
    """The caller's end."""

    def __init__(self, program: main.Program | Fresh, folder: str) -> None:
        self._program = program
        self._folder = folder
        self._socket, self._far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._pid: int | None = None
        # The runs of a search share the server.
        self._lock = threading.Lock()
        # A new thread has none of the caller's thread-local state: no `no_grad`, no autocast, and
        # no OpenMP pool, whose missing threads a forked process would wait for.
        self._forker = threading.Thread(target=self._fork, name="MainThread", daemon=False)

    def open(self) -> None:
        scheduler.flush_output()
        self._forker.start()
        self._forker.join()

    def _fork(self) -> None:
        with self._far_end:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*use of fork.. may lead", DeprecationWarning)
                self._pid = os.fork()
            if self._pid == 0:
                self._socket.close()
                _in_child(self._become_server)

    def _become_server(self) -> None:
        # The terminal's Ctrl-C then reaches the caller alone.
        os.setsid()
        if isinstance(self._program, main.Program):
            return _serve(self._far_end, self._program, self._folder)
        self._far_end.set_inheritable(True)
        arguments = (self._far_end.fileno(), self._folder, sys.argv, *self._program[1:])
        # The path comes first, as this package itself may be found only through it.
        start = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve_afresh"
        environment = os.environ | {"PYTHONHASHSEED": str(self._program.hash_seed)}
        command = [sys.executable, "-c", f"{start}; serve_afresh{arguments!r}"]
        os.execve(sys.executable, command, environment)

    def start(self, setup: Setup, descriptors: Sequence[int]) -> int:
        """Forks a rank with this socket, shared memory, output and error output. Gives its pid."""
        return self._ask(setup, descriptors)

    def stop(self, pid: int) -> int:
        """Kills a rank and what it has started. Gives its exit status, or minus a signal."""
        return self._ask(pid, [])

    def interrupt(self) -> None:
        """Any thread may call this. The ranks die, and so whatever waits for one goes on."""
        self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if self._forker.is_alive():
            self._forker.join()
        self.interrupt()
        if self._pid is not None:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._pid, 0)
        self._socket.close()
        self._far_end.close()

    def _ask(self, request: Setup | int, descriptors: Sequence[int]) -> int:
        try:
            with self._lock:
                socket.send_fds(self._socket, [pickle.dumps(request)], descriptors)
                answer = pickle.loads(self._socket.recv(_MOST_BYTES))
        except (EOFError, ConnectionError):
            raise Error("the process that starts the ranks could not start, or has died") from None
        if isinstance(answer, OSError):
            raise answer
        return answer


def remove_folder(folder: str) -> None:
    """What is left of it is no reason to fail a run."""
    with contextlib.suppress(OSError):
        remove_tree(folder)


def _in_child(body: Callable[[], None]) -> NoReturn:
    """A forked process must never return into its parent's code."""
    try:
        body()
        os._exit(0)
    except SystemExit as exit:
        os._exit(exit.code if isinstance(exit.code, int) else int(exit.code is not None))
    except BaseException:
        os.write(2, traceback.format_exc().encode())
    finally:
        os._exit(1)


def serve_afresh(
    caller: int, folder: str, argv: list[str], fakes_cuda: bool, is_dry: bool, file: str
) -> None:
    sys.argv = argv
    os.set_inheritable(caller, False)
    # Unpickling imports the user's modules, whose errors are the rank's like any other.
    program = main.Program(lambda: pickle.loads(Path(file).read_bytes())(), fakes_cuda, is_dry)
    _in_child(lambda: _serve(socket.socket(fileno=caller), program, folder))


def _serve(caller: socket.socket, program: main.Program, folder: str) -> None:
    try:
        adopt_orphans()
        # A collection would write to every object, and so copy all the caller's memory.
        gc.freeze()
        process.forget_parent()
        main.prepare(program)
        if program.preloads and not preloading.load(program.preloads, caller, folder):
            return
        # This may be a new process by now.
        adopt_orphans()
        gc.freeze()
        with contextlib.suppress(ConnectionError):
            while True:
                message, descriptors, _, _ = socket.recv_fds(caller, _MOST_BYTES, 4)
                if not message:
                    break
                request = pickle.loads(message)
                answer: Any
                try:
                    if isinstance(request, int):
                        answer = _stop(request)
                    elif (answer := os.fork()) == 0:
                        caller.close()
                        _become_rank(program, request, descriptors)
                except OSError as error:
                    answer = error
                for descriptor in descriptors:
                    os.close(descriptor)
                caller.send(pickle.dumps(answer))
    finally:
        _stop_all()
        remove_openmps_file(os.getpid())
        remove_folder(folder)


def _become_rank(program: main.Program, setup: Setup, descriptors: list[int]) -> NoReturn:
    def body() -> None:
        os.setpgid(0, 0)
        die_with_parent()
        host, memory, output, errors = descriptors
        for target, source in enumerate([os.open(os.devnull, os.O_RDONLY), output, errors]):
            os.dup2(source, target)
            os.close(source)
        os.set_inheritable(host, False)
        os.set_inheritable(memory, False)
        main.run(program, setup, host, memory)

    _in_child(body)


def _kill(pid: int) -> None:
    """An id is not used again before its process has been waited for, so this hits no stranger."""
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


def _stop(pid: int) -> int:
    _kill(pid)
    _, status = reap(pid)
    with contextlib.suppress(ChildProcessError):
        while True:
            reap(-pid)
    return os.waitstatus_to_exitcode(status)


def _stop_all() -> None:
    """Each round makes orphans of the next generation."""
    with contextlib.suppress(ChildProcessError):
        while True:
            if reap(-1, os.WNOHANG)[0] == 0:
                children = list(_children())
                for pid in children:
                    _kill(pid)
                for pid in children:
                    reap(pid)


def _children() -> Iterator[int]:
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{name}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                yield int(name)
