"""The functions that the ranks of `trainyard-run` run."""

import builtins
import importlib.machinery
import io
import multiprocessing.spawn
import os
import pickle
import pkgutil
import sys
import types
from collections.abc import Collection
from typing import NamedTuple

from .._launch import Spawn, Torchrun
from . import children, preloading, scheduler
from .patches import processes as patches

_descriptors: list[int] = []


class Inherited(NamedTuple):
    """A descriptor in the pickled arguments of `spawn`, by its place among them."""

    place: int

    def detach(self) -> int:
        return os.dup(_descriptors[self.place])


def run_as_main(command: list[str], is_module: bool) -> None:
    """What `python script.py` or `python -m module` does.

    `runpy`'s public functions would take `__main__` away again, while threads and `atexit`
    functions may still need it, as to pickle an object of the script's own class.
    """
    preloading.catch_up()
    sys.argv = list(command)
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    path = os.path.abspath(command[0])
    if is_module:
        sys.path.insert(0, os.getcwd())
        patches.run_module_as_main(command[0], names_itself=True)
    elif pkgutil.get_importer(path):
        # It is a folder or an archive.
        sys.path.insert(0, path)
        patches.run_module_as_main("__main__", names_itself=False)
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        source = loader.get_data(path)
        code = pkgutil.read_code(io.BytesIO(source))
        exec(code or compile(source, path, "exec", dont_inherit=True), vars(main))


def run_command(rank: int, arguments: list[str]) -> None:
    """A function to spawn, which does what `python` does with these arguments."""
    is_module = arguments[0] == "-m"
    run_as_main(arguments[1:] if is_module else arguments, is_module)


def run_spawned(request: Spawn, descriptors: list[int]) -> None:
    """As in a real child, the script is imported again, and sees only the arguments."""
    _take_environment(request.environment, keep=["TRAINYARD_DIR", *request.torchrun_variables])
    preloading.catch_up()
    _descriptors[:] = descriptors
    pickled = io.BytesIO(request.pickled)
    # `prepare` would not import the script if the launcher's `__main__` had the same name.
    sys.modules["__main__"] = types.ModuleType("__main__")
    with patches.bootstrapping():
        multiprocessing.spawn.prepare(pickle.load(pickled))
        function, arguments = pickle.load(pickled)
    function(scheduler.current().rank, *arguments)


def run_launched(request: Torchrun, own_variables: Collection[str]) -> None:
    _take_environment(request.environment, keep=["TRAINYARD_DIR", *own_variables])
    os.chdir(request.folder)
    # `torch.distributed.launch` passes the local rank in this form.
    command = [word.replace("${local_rank}", os.environ["LOCAL_RANK"]) for word in request.command]
    run_as_main(command, request.is_module)


def _take_environment(environment: dict[str, str], keep: Collection[str]) -> None:
    environment = environment | {name: os.environ[name] for name in keep}
    os.environ.clear()
    os.environ.update(environment | children.variables(environment))
