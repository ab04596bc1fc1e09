"""The patches for how a rank's process starts and ends, and for those that it starts."""

import atexit
import contextlib
import multiprocessing.process
import multiprocessing.util
import runpy
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch.distributed.launcher.api  # The caller imports it once for all runs.

from ..patching import Patch, by

# The functions of `importlib` that cache a compiled module.
BYTECODE_WRITERS = ("set_data", "_write_atomic")


def table() -> list[Patch]:
    from .. import children, files, host_names, launching, pacing, process
    from ..preloading import trial

    return [
        Patch(
            "warnings.showwarning",
            by(process.show_warning),
            "pytest collects warnings in a list, which nobody would read in a rank.",
        ),
        Patch(
            "weakref.finalize._registered_with_atexit",
            by(False),
            "The caller's `atexit` functions are dropped, so the next finalizer registers anew.",
        ),
        Patch(
            "torch.multiprocessing.spawn.start_processes",
            launching.simulating_spawn,
            "The processes that a script spawns are simulated ranks.",
        ),
        Patch(
            "torch.distributed.launcher.api.launch_agent",
            by(launching.launch_agent),
            "So are those of `accelerate launch`, which calls torchrun's agent.",
        ),
        Patch(
            "os.chdir",
            files.entering_by_descriptor,
            "The host can open a private folder for a rank, but cannot enter it.",
        ),
        Patch(
            "torch.serialization._opener.__new__",
            by(staticmethod(lambda cls, *args, **kwargs: object.__new__(cls))),
            "Python 3.13 inlines a plain `__init__`, and `faulthandler` stops at that frame.",
        ),
        Patch("socket.gethostname", host_names.naming, "Programs tell nodes apart by it."),
        Patch("os.uname platform.uname", host_names.naming_the_system, "They have it too."),
        Patch(
            "socket.gethostbyname socket.getaddrinfo",
            host_names.resolving,
            "No name server knows those names.",
        ),
        Patch(
            "socket.gethostbyname_ex socket.gethostbyaddr",
            host_names.resolving_in_full,
            "The same holds for these.",
        ),
        Patch(
            "os.putenv",
            launching.noting_variables,
            "A spawned rank inherits RANK and its like only if the script has set them.",
        ),
        Patch(
            "os._Environ.setdefault",
            launching.noting_defaults,
            "It would have set them, if the script did not have torchrun's.",
        ),
        Patch(
            "os._Environ.get os._Environ.__contains__",
            launching.noting_questions,
            "The same may hold after these.",
        ),
        Patch(
            "os._Environ.__getitem__",
            trial.noting_reads,
            "A library whose import reads RANK or its like must be imported in each rank.",
        ),
        Patch("platform.node", trial.noting_calls, "So must one that asks for the host's name."),
        *(
            Patch(
                f"torch.{kind}.manual_seed_all",
                by(lambda seed: None),
                "For a device that cannot be there, `torch.manual_seed` would format a stack.",
                applies=not is_built,
                may_be_missing=True,
            )
            for kind, is_built in [
                ("xpu", torch.xpu._is_compiled()),
                ("mtia", torch.mtia._is_compiled()),
            ]
        ),
        Patch(
            "subprocess.Popen.poll multiprocessing.process.BaseProcess.is_alive",
            pacing.noting_polls,
            "The sleeps of a loop that polls a child must not outrun it.",
        ),
        Patch(
            "subprocess.Popen.__init__",
            children.guarding_subprocesses,
            "A child with an environment of its own must not make a real process group either.",
        ),
        Patch(
            "subprocess.Popen.__init__",
            launching.simulating_accelerates_child,
            "The one process of `accelerate launch` is a simulated rank too.",
        ),
    ]


def forget_exit_functions() -> None:
    """Leaves only those that a new interpreter has once it has imported `multiprocessing`."""
    atexit._clear()
    for finalizer in list(vars(weakref.finalize)["_registry"]):
        finalizer.atexit = False
    vars(multiprocessing.process)["_children"].clear()
    vars(multiprocessing.util)["_finalizer_registry"].clear()
    atexit.register(vars(multiprocessing.util)["_exit_function"])


def configure_multiprocessing(**settings: object) -> None:
    vars(multiprocessing.current_process())["_config"].update(settings)


def join_threads_and_run_exit_functions() -> None:
    vars(threading)["_shutdown"]()
    atexit._run_exitfuncs()


def run_module_as_main(name: str, names_itself: bool) -> None:
    """Runs it in the `__main__` that is there. `names_itself` puts its file into `sys.argv`."""
    vars(runpy)["_run_module_as_main"](name, names_itself)


@contextlib.contextmanager
def bootstrapping() -> Iterator[None]:
    """`multiprocessing` then refuses a script that spawns while it is being imported."""
    process = vars(multiprocessing.current_process())
    process["_inheriting"] = True
    try:
        yield
    finally:
        del process["_inheriting"]


@contextlib.contextmanager
def temporary_files_in(folder: str) -> Iterator[None]:
    usual = tempfile.tempdir
    tempfile.tempdir = folder
    try:
        yield
    finally:
        tempfile.tempdir = usual


def local_ranks_filter(config: Any) -> frozenset[int] | None:
    return frozenset(config.logs_specs._local_ranks_filter or ()) or None
