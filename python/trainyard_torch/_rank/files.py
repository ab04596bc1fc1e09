"""Has the host see, and perhaps redirect, what a rank and its children do with files."""

import ctypes
import errno
import faulthandler
import fcntl
import functools
import os
import stat
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .. import _syscalls as syscalls
from .._channel import Channel
from .._errors import InvalidInput
from .._protocol import DUMP_STACK, Watching

_PR_SET_DUMPABLE = 4
_PR_SET_NO_NEW_PRIVS = 38
_SET_MODE_FILTER = 1
# The second flag, of Linux 5.19, keeps a signal from interrupting a call that the host has begun.
_NEW_LISTENER_AND_KILLABLE_WAIT = 1 << 3 | 1 << 5
_AUDIT_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}

# Instructions of classic BPF, and what a filter may answer.
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_BITS, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _NOTIFY, _MISSING = 0x7FFF0000, 0x7FC00000, 0x50000 | errno.ENOSYS
# Where the filter finds the call's number, the architecture, and the arguments.
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16
# Programs do without these where the kernel lacks them: `io_uring_setup`, `openat2`, and all from
# `fchmodat2` on, which this filter does not know.
_REFUSED, _FIRST_UNKNOWN = (425, 437), 452
_LOCKING = (fcntl.F_SETLK, fcntl.F_SETLKW, fcntl.F_OFD_SETLK, fcntl.F_OFD_SETLKW)

_is_redirected = False


def watch(watching: Watching, host: Channel) -> None:
    """Tells the host why that cannot be done, or gives it the filter's listener."""
    global _is_redirected
    stacks = os.open(watching.stacks, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    faulthandler.register(DUMP_STACK, stacks, all_threads=False)
    try:
        listener = _install_filter(watching.redirects)
    except OSError as error:
        return host.send(str(error))
    host.send(None)
    host.receive()
    host.send_descriptors([listener])
    os.close(listener)
    host.receive()
    _is_redirected = watching.redirects


def entering_by_descriptor(change: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(change)
    def chdir(path: Any) -> None:
        if not _is_redirected or isinstance(path, int):
            return change(path)
        folder = os.open(path, os.O_PATH | os.O_DIRECTORY)
        try:
            os.fchdir(folder)
        finally:
            os.close(folder)

    return chdir


def _install_filter(redirects: bool) -> int:
    if not syscalls.IS_KNOWN_MACHINE:
        raise OSError(f"the system calls of {syscalls.MACHINE} are not known")
    instructions = list(_filter(redirects))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    # The host reads paths from this process's memory.
    syscalls.prctl(_PR_SET_DUMPABLE, 1)
    syscalls.prctl(_PR_SET_NO_NEW_PRIVS, 1)
    number = syscalls.NUMBERS["seccomp"]
    return syscalls.invoke(number, _SET_MODE_FILTER, _NEW_LISTENER_AND_KILLABLE_WAIT, program)


def _filter(redirects: bool) -> Iterator[tuple[int, int, int, int]]:
    """Each instruction has a code, how far to jump if it holds and if not, and an operand."""

    def returning(answer: int, code: int, operand: int) -> list[tuple[int, int, int, int]]:
        return [(code, 0, 1, operand), (_RETURN, 0, 0, answer)]

    yield _LOAD, 0, 0, _ARCHITECTURE
    yield _IF_EQUAL, 1, 0, _AUDIT_ARCHITECTURES[syscalls.MACHINE]
    yield _RETURN, 0, 0, _MISSING if redirects else _ALLOW
    yield _LOAD, 0, 0, _NUMBER
    if redirects:
        yield from returning(_MISSING, _IF_AT_LEAST, _FIRST_UNKNOWN)
        for number in _REFUSED:
            yield from returning(_MISSING, _IF_EQUAL, number)
    for number, (operation, arguments, _) in syscalls.BY_NUMBER.items():
        if not redirects and operation not in syscalls.FOR_RACES:
            continue
        body = [(_RETURN, 0, 0, _NOTIFY)]
        if operation == "look" and "follow" in arguments:
            # This is how the C library makes an `fstat`.
            load = _LOAD, 0, 0, _ARGUMENTS + 8 * arguments.index("follow")
            body = [load, *returning(_ALLOW, _IF_BITS, syscalls.AT_EMPTY_PATH), *body]
        elif "command" in arguments:
            body = [(_LOAD, 0, 0, _ARGUMENTS + 8 * arguments.index("command"))]
            for command in _LOCKING:
                body += returning(_NOTIFY, _IF_EQUAL, command)
            body.append((_RETURN, 0, 0, _ALLOW))
        yield _IF_EQUAL, 0, len(body), number
        yield from body
    yield _RETURN, 0, 0, _ALLOW


def reopen_inherited() -> None:
    """The caller's open files, such as its log, would be a way round the host."""
    if not _is_redirected:
        return
    for number in map(int, os.listdir("/proc/self/fd")):
        try:
            status, flags = os.fstat(number), fcntl.fcntl(number, fcntl.F_GETFL)
        except OSError:
            continue  # It was that of the listing.
        if stat.S_ISREG(status.st_mode) and status.st_nlink and flags & os.O_ACCMODE:
            own = os.open(f"/proc/self/fd/{number}", flags & (os.O_ACCMODE | os.O_APPEND))
            if not os.path.sameopenfile(own, number):
                os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, number, os.get_inheritable(number))
            os.close(own)
    for mapping in Path("/proc/self/maps").read_bytes().split(b"\n")[:-1]:
        _, rights, _, _, inode, *name = mapping.split(maxsplit=5)
        path = os.fsdecode(b"".join(name)).replace("\\012", "\n")
        if rights == b"rw-s" and os.path.isfile(path):
            _refuse_if_private(path, int(inode))


def _refuse_if_private(path: str, inode: int) -> None:
    """Opening a file for writing gives the run a copy of its own, unless the file is real."""
    os.close(os.open(path, os.O_WRONLY))
    if os.stat(path).st_ino != inode:
        raise InvalidInput(
            f"the caller has mapped {path} for writing, which a search cannot keep private. Map "
            "it inside the function, map it read-only, or name it in real_files."
        )
