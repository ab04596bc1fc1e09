"""The system calls on files that a rank's filter passes to its host, and what their arguments are.

A seccomp filter sees native code and child processes too, and needs no privilege. If the host dies,
these calls fail, so nothing reaches the user's files behind its back.
"""

import ctypes
import os
import platform
import signal
from typing import NamedTuple

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


class Syscall(NamedTuple):
    # The method of `Operations` that serves it.
    operation: str
    # A role for each argument. `at` is the folder in which `path` begins, and `follow` has the
    # flag AT_SYMLINK_NOFOLLOW. `in` and `out` are buffers, whose length follows their name or is in
    # `size`. A `_` is passed on as it is.
    arguments: list[str]
    # Whether it follows a symbolic link at the end of its path.
    follows: bool


_ARCHITECTURES = ("x86_64", "aarch64")
# Each row has a name, its number on each architecture, its operation and its arguments. An `l`
# after the operation says that it does not follow links.
_TABLE = """
    open          2    -  open     - path flags mode
    creat        85    -  open     - path mode
    openat      257   56  open     - at path flags mode
    stat          4    -  look     - path out:stat
    lstat         6    -  look     l path out:stat
    newfstatat  262   79  look     - at path out:stat follow
    statx       332  291  look     - at path follow _ out:statx
    access       21    -  look     - path _
    faccessat   269   48  look     - at path _
    faccessat2  439  439  look     - at path _ follow
    readlink     89    -  inspect  l path out size
    readlinkat  267   78  inspect  l at path out size
    statfs      137   43  inspect  - path out:statfs
    getxattr    191    8  inspect  - path text out size
    lgetxattr   192    9  inspect  l path text out size
    listxattr   194   11  inspect  - path out size
    llistxattr  195   12  inspect  l path out size
    chmod        90    -  amend    - path _
    fchmod       91   52  amend    - fd _
    fchmodat    268   53  amend    - at path _
    chown        92    -  amend    - path _ _
    lchown       94    -  amend    l path _ _
    fchown       93   55  amend    - fd _ _
    fchownat    260   54  amend    - at path _ _ follow
    utime       132    -  amend    - path in:seconds
    utimes      235    -  amend    - path in:times
    futimesat   261    -  amend    - at path in:times
    utimensat   280   88  amend    - at path in:times follow
    setxattr    188    5  amend    - path text in size _
    lsetxattr   189    6  amend    l path text in size _
    fsetxattr   190    7  amend    - fd text in size _
    removexattr 197   14  amend    - path text
    lremovexattr 198  15  amend    l path text
    fremovexattr 199  16  amend    - fd text
    truncate     76   45  truncate - path size
    mkdir        83    -  mkdir    l path mode
    mkdirat     258   34  mkdir    l at path mode
    unlink       87    -  unlink   l path
    unlinkat    263   35  unlink   l at path flags
    rmdir        84    -  rmdir    l path
    rename       82    -  rename   l path path2
    renameat    264   38  rename   l at path at2 path2
    renameat2   316  276  rename   l at path at2 path2 flags
    link         86    -  link     l path path2
    linkat      265   37  link     l at path at2 path2 flags
    symlink      88    -  symlink  l text path
    symlinkat   266   36  symlink  l text at path
    mknod       133    -  mknod    l path mode _
    mknodat     259   33  mknod    l at path mode _
    chdir        80   49  enter    - path
    execve       59  221  enter    - path
    bind         49  200  bind     l _ in size
    getcwd       79   17  getcwd   - out size
    flock        73   32  lock     - fd
    fcntl        72   25  lock     - fd command
    seccomp     317  277  -        -
    tkill       200  130  -        -
"""
# The operations that the check `file-race` has to see, even if it redirects none.
FOR_RACES = "open look truncate mkdir unlink rmdir rename link symlink lock".split()

AT_FDCWD = -100
AT_SYMLINK_NOFOLLOW = 0x100
AT_REMOVEDIR = 0x200
AT_SYMLINK_FOLLOW = 0x400
AT_EMPTY_PATH = 0x1000

MACHINE = platform.machine()
IS_KNOWN_MACHINE = MACHINE in _ARCHITECTURES
LENGTHS = {
    "stat": 144 if MACHINE == "x86_64" else 128,
    "statx": 256,
    "statfs": 120,
    "seconds": 16,
    "times": 32,
}

NUMBERS: dict[str, int] = {}
BY_NUMBER: dict[int, Syscall] = {}
for _name, *_row in map(str.split, _TABLE.strip().splitlines()):
    if IS_KNOWN_MACHINE and (_number := _row[_ARCHITECTURES.index(MACHINE)]) != "-":
        NUMBERS[_name] = int(_number)
        if _row[2] != "-":
            BY_NUMBER[int(_number)] = Syscall(_row[2], _row[4:], _row[3] != "l")

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long


def invoke(number: int, *arguments: object) -> int:
    """Makes a system call, with whole numbers, bytes and buffers. It raises `OSError`."""
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result = _libc.syscall(ctypes.c_long(number), *words)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def prctl(option: int, value: int) -> None:
    _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def die_with_parent() -> None:
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    prctl(_PR_SET_CHILD_SUBREAPER, 1)
