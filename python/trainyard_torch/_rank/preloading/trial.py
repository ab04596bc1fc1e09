"""Makes imports, and notes the packages whose import belongs in each rank.

Such an import reads a variable like RANK or the host's name, changes a file, runs a program or the
user's code, fails, uses a GPU or a global generator, or leaves a thread, an open file, a
generator of its own or a name with the process's id.
"""

import contextlib
import importlib
import inspect
import os
import pickle
import random
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import torch

from ..._frames import Owner, owner
from .. import node, patching, process, scheduler
from ..patches import processes as patches
from . import leading
from .leading import Import

if TYPE_CHECKING:
    from . import Request

# Python's audit events. Those that change a file have its path at this place among their arguments.
_CHANGES = dict.fromkeys(["os.link", "os.symlink"], 1) | dict.fromkeys(
    "os.chmod os.chown os.mkdir os.remove os.rename os.rmdir os.truncate os.utime".split(), 0
)
_REFUSED = frozenset(
    """os.exec os.fork os.forkpty os.posix_spawn os.system subprocess.Popen socket.connect
    socket.gethostname sqlite3.connect""".split()
) | {scheduler.NOT_A_RANK}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT


class Effects(NamedTuple):
    """The variables that the imports have set, and their output and error output."""

    variables: dict[str, str] = {}
    printed: tuple[str, str] = ("", "")


class _Trial:
    def __init__(self, own_variables: frozenset[str], scratch: str) -> None:
        self.unfit: set[str] = set()
        self._own_variables = own_variables
        self._scratch = os.path.join(scratch, "")
        self._generators = _generators()
        # The package that was turned to last, and all whose code may have run since.
        self._latest = ""
        self._running: set[str] = set()

    def make(self, wanted: Import) -> None:
        modules = set(sys.modules)
        resources = _resources()
        self.turn_to(_package(wanted.module))
        try:
            module = __import__(wanted.module, fromlist=wanted.names)
            # A lazy package imports its modules only now.
            for name in filter("*".__ne__, wanted.names):
                getattr(module, name)
        except BaseException:
            self.unfit.add(_package(wanted.module))
        new = sys.modules.keys() - modules
        if _resources() != resources:
            self.unfit.update(map(_package, [wanted.module, *new]))
        if holders := list(filter(_holds_something_own, new)):
            self.unfit.update(map(_package, [wanted.module, *holders]))

    def turn_to(self, package: str) -> None:
        """Blames the packages that have drawn from a global generator since the last turn."""
        if package != self._latest:
            if (generators := _generators()) != self._generators:
                self.unfit |= self._running
            self._generators = generators
            self._latest = package
            self._running = {package} | _importers()

    def blame_importers(self) -> None:
        self.unfit |= _importers() or {self._latest}

    def is_own(self, variable: object) -> bool:
        return isinstance(variable, str | bytes) and os.fsdecode(variable) in self._own_variables

    def is_refused(self, event: str, arguments: tuple[Any, ...]) -> bool:
        if event == "open" and arguments[2] & _WRITING:
            return not self._may_change(arguments[0])
        if event == "os.mkdir" and os.path.isdir(arguments[0]):
            return False
        if event in _CHANGES:
            return not self._may_change(arguments[_CHANGES[event]])
        if event == "exec":
            file = getattr(arguments[0], "co_filename", "")
            return owner(file) == Owner.USER and os.path.isfile(file)
        return event in _REFUSED

    def _may_change(self, path: Any) -> bool:
        if isinstance(path, int):
            return True
        path = os.path.abspath(os.fsdecode(path))
        return path.startswith(self._scratch) or path == os.devnull


_active: _Trial | None = None


def run(request: "Request", scratch: str) -> tuple[Effects, "Request | None"]:
    """If any import is unfit, it also gives the request to try instead."""
    global _active
    # Its global generator would otherwise look changed by whichever library imports it first.
    with contextlib.suppress(ImportError):
        importlib.import_module("numpy.random")
    before = set(sys.modules)
    node.enter(request.node)
    with _as_in_a_rank(request, scratch), _capturing(1) as output, _capturing(2) as errors:
        process.open_standard_streams()
        imports = request.imports or leading.imports_of(request.script, request.is_module)
        imports = [wanted for wanted in imports if not _is_made(wanted)]
        # No hook can be removed, and each slows the ranks a little.
        if imports:
            sys.addaudithook(_audit)
        _active = trial = _Trial(request.own_variables, scratch)
        for wanted in imports:
            trial.make(wanted)
        _active = None
        trial.turn_to("")
        scheduler.flush_output()
        variables = dict(os.environ.items() - request.environment.items())
        effects = Effects(variables, (_text_of(output), _text_of(errors)))
    if not trial.unfit:
        return effects, None
    new = (name for name in sys.modules if name not in before)
    fit = [Import(name) for name in new if _package(name) not in trial.unfit]
    # A package that is left out may have set these for one that it imports.
    own_variables = request.own_variables.union(variables)
    return effects, request._replace(imports=fit, own_variables=own_variables)


def noting_reads(original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def read(environment: Any, name: Any) -> Any:
        if _active and _active.is_own(name) and not _is_pythons_own():
            _active.blame_importers()
        return original(environment, name)

    return read


def noting_calls(original: Callable[[], Any]) -> Callable[[], Any]:
    def call() -> Any:
        if _active:
            _active.blame_importers()
        return original()

    return call


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if _active and event == "import":
        _active.turn_to(_package(arguments[0]))
    elif _active and _active.is_refused(event, arguments) and not _is_pythons_own():
        _active.blame_importers()
        raise PermissionError(f"{event} is left to the ranks")


def _is_made(wanted: Import) -> bool:
    names = patching.names_in(sys.modules.get(wanted.module))
    return bool(names) and names.keys() >= set(wanted.names)


def _importers() -> set[str]:
    """The packages that are being imported."""
    packages = set()
    frame = inspect.currentframe()
    while frame and frame.f_code is not _Trial.make.__code__:
        if frame.f_code.co_name == "<module>":
            packages.add(_package(str(frame.f_globals.get("__name__"))))
        frame = frame.f_back
    return packages


def _is_pythons_own() -> bool:
    """Whether Python caches a module that it has compiled, or asks a program about the machine."""
    frame = inspect.currentframe()
    while frame and owner(frame.f_code.co_filename) >= Owner.PYTHON:
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        if file.startswith("<frozen importlib"):
            return function in patches.BYTECODE_WRITERS
        if file.endswith(("/ctypes/util.py", "/platform.py")):
            return True
        frame = frame.f_back
    return False


def _package(module: str) -> str:
    return module.partition(".")[0]


def _holds_something_own(module: str) -> bool:
    """Whether it has a generator, or a name that is made of the process's id."""
    generators: tuple[type, ...] = (random.Random, torch.Generator)
    if numpy := sys.modules.get("numpy.random"):
        generators += (numpy.Generator, numpy.RandomState)
    pid = str(os.getpid())
    for name, value in patching.names_in(sys.modules[module]).items():
        if str(name).startswith("__"):
            continue
        if type(value) in generators and not _is_global(value):
            return True
        if type(value) is str and pid in value and pid in re.findall(r"\d+", value):
            return True
    return False


def _is_global(generator: object) -> bool:
    """Each rank seeds these."""
    numpy = sys.modules.get("numpy.random")
    draws: list[Any] = [random.random, *([numpy.rand] if numpy else [])]
    return generator is torch.default_generator or any(generator is f.__self__ for f in draws)


def _generators() -> object:
    numpy = sys.modules.get("numpy.random")
    torchs = torch.default_generator.get_state().view(torch.int64).tolist()
    return random.getstate(), torchs, numpy and pickle.dumps(numpy.get_state())


def _resources() -> object:
    """What ranks must not have in common, or would lose in a fork."""
    descriptors = os.listdir("/proc/self/fd")
    return threading.active_count(), descriptors, os.getcwd(), torch.cuda.is_initialized()


@contextlib.contextmanager
def _as_in_a_rank(request: "Request", scratch: str) -> Iterator[None]:
    environment = dict(os.environ)
    folder = os.getcwd()
    os.chdir(request.folder)
    os.environ.clear()
    os.environ.update(request.environment)
    first = request.folder if request.is_module else os.path.dirname(request.script)
    sys.path.insert(0, first)
    with patches.temporary_files_in(scratch):
        yield
    if first in sys.path:
        sys.path.remove(first)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)


@contextlib.contextmanager
def _capturing(descriptor: int) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as file, open(os.dup(descriptor), "wb") as real:
        os.dup2(file.fileno(), descriptor)
        yield file
        os.dup2(real.fileno(), descriptor)


def _text_of(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")
