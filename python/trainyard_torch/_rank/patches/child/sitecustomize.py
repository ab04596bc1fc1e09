"""Keeps a process that a rank has started from making a process group, which would be real.

A new interpreter has no simulated GPU either. A rank that it was meant to be usually chooses its
GPU first, and would die of that before it could be refused.

Every new interpreter imports this file, as its folder is on a rank's PYTHONPATH. That may be
another version of Python without this package, so it uses only the standard library.
"""

import importlib.machinery
import os
import select
import sys
import traceback
from typing import Any, NoReturn

# It holds a rank, a colon, and the path of a pipe that the host reads.
VARIABLE = "TRAINYARD_PARENT"
HAS_GPUS = "TRAINYARD_PARENT_HAS_GPUS"
FOLDER = os.path.dirname(__file__)


def refuse_process_groups() -> None:
    """These come before any port is opened, however the program has imported their callers."""
    dist = sys.modules["torch.distributed"]
    if dist.is_available():
        dist.distributed_c10d.rendezvous = _refuse
        dist.distributed_c10d._new_process_group_helper = _refuse
        dist.TCPStore.__init__ = _refuse
        if hasattr(dist, "ProcessGroupGloo"):
            dist.ProcessGroupGloo.__init__ = _refuse


def _refuse_gpus() -> None:
    if os.environ.get(HAS_GPUS):
        cuda: Any = sys.modules["torch.cuda"]
        cuda.set_device = cuda._lazy_init = lambda *args, **kwargs: _report("uses a GPU")


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    _report("makes a process group")


def _report(what: str) -> NoReturn:
    """The host is told too, as the rank may ignore its child's failure, or wait for ever."""
    rank, _, pipe = os.environ.get(VARIABLE, "").partition(":")
    lines = [rank, what]
    for frame in reversed(traceback.extract_stack()):
        lines.append(f'File "{frame.filename}", line {frame.lineno} in {frame.name}')
    try:
        descriptor = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
        # A write of this size is not mixed with another child's.
        os.write(descriptor, os.fsencode("\n".join(lines))[: select.PIPE_BUF - 1] + b"\0")
        os.close(descriptor)
    except OSError:
        pass  # The run has ended.
    raise RuntimeError(f"trainyard does not support a child of a rank that {what}")


class _AfterImport:
    """A finder that finds nothing of its own, and only patches two of PyTorch's modules."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        patch = {"torch.distributed": refuse_process_groups, "torch.cuda": _refuse_gpus}.get(name)
        if patch is None:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                patch()

            spec.loader.exec_module = execute_and_patch
        return spec


def _import_the_hidden_sitecustomize() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != FOLDER]
    if importlib.machinery.PathFinder.find_spec(__name__):
        del sys.modules[__name__]
        importlib.import_module(__name__)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterImport())
    _import_the_hidden_sitecustomize()
