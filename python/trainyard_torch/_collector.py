"""Keeps Python's garbage collector away from large imports."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def freezing() -> Iterator[None]:
    """No object is collected meanwhile, and none that exists at the end ever is.

    For PyTorch, collections would take a third of the import, and a second at the exit.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()
