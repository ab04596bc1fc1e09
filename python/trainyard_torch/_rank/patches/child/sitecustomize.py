"""Keeps a process that a rank has started from making a process group, which would be real.

A new interpreter has no simulated GPU either. A rank that it was meant to be usually chooses its
GPU first, and would die of that before it could be refused.

Every new interpreter imports this file, as its folder is on a rank's PYTHONPATH. That may be
another version of Python without this package, so it needs only the standard library.
"""

import importlib.machinery
import os
import select
import sys
import traceback
import types
from typing import Any, NoReturn

# It holds a rank, a colon, and the path of a pipe that the host reads.
VARIABLE = "TRAINYARD_PARENT"
# It holds the properties of the node's GPUs as JSON, and is empty if there are none.
GPU = "TRAINYARD_PARENT_GPU"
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
    if not os.environ.get(GPU):
        return
    import json

    cuda: Any = sys.modules["torch.cuda"]
    # Dynamo has a different rule for each, and cannot be imported if they are one object.
    for name in ("set_device", "_lazy_init"):
        setattr(cuda, name, lambda *args, **kwargs: _report("uses a GPU"))
    # Libraries ask these when they are imported, also in a worker that never uses a GPU.
    properties = types.SimpleNamespace(**json.loads(os.environ[GPU]))
    cuda.get_device_properties = lambda device=None: properties
    cuda.current_device = lambda: 0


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


class _StandIns:
    """The last finder. A spawned worker imports its script again, and so what the rank imported.

    The stand-ins take seconds to import, so this waits until a program misses one of the packages.
    """

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in ("flash_attn", "triton") or not os.environ.get(GPU):
            return None
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        machinery = (__name__, "importlib", "importlib._bootstrap", "_frozen_importlib")
        importer = next((module for module in modules if module not in machinery), "")
        # PyTorch would take the stand-in for the real Triton, and `importlib.util` only looks.
        if importer.partition(".")[0] in ("torch", "importlib"):
            return None
        sys.meta_path.remove(self)
        try:
            from trainyard_torch._rank.patches.stand_ins import finder_of_packages
        except ImportError:
            return None
        finder = finder_of_packages({})
        sys.meta_path.insert(0, finder)
        return finder.find_spec(name)


def _import_the_hidden_sitecustomize() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != FOLDER]
    if importlib.machinery.PathFinder.find_spec(__name__):
        del sys.modules[__name__]
        importlib.import_module(__name__)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterImport())
    sys.meta_path.append(_StandIns())
    _import_the_hidden_sitecustomize()
