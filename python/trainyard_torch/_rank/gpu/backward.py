"""Backward passes on the simulated GPU."""

from collections.abc import Sequence
from typing import Any

import torch

from ..patches.gpu_internals import errors_in_backward
from . import devices


class Engine:
    """Stands in for autograd's engine, and has it work in the thread that calls it.

    The engine has no threads for these GPUs, and the scheduler must see each thread that makes
    calls. Setting the flag once would not do, as it holds only in one thread.
    """

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, tensors: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        # On CUDA, hooks run in a thread whose current GPU is that of their tensors.
        gpus = [each.get_device() for each in tensors if getattr(each, "is_cuda", False)]
        outer = devices.exchange(gpus[0] if gpus else -1)
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return self._engine.run_backward(tensors, *args, **kwargs)
        except SystemError:
            if not errors_in_backward:
                raise
        finally:
            devices.exchange(outer)
        raise errors_in_backward.pop()
