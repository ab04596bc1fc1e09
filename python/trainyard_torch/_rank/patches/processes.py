"""The patches for how a rank's process starts and ends."""

import atexit
import multiprocessing.process
import multiprocessing.util
import threading
import weakref

from ..patching import Patch, by


def table() -> list[Patch]:
    from .. import process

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
