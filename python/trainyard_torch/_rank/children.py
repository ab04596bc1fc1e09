"""Has every child of a rank refuse to make a process group. Other work is left to it."""

import functools
import inspect
import json
import os
from collections.abc import Callable, Mapping
from typing import Any

from . import node
from .patches.child import sitecustomize

_parent = ""


def guard(rank: int, pipe: str) -> None:
    """A child that tries writes to `pipe`."""
    global _parent
    _parent = f"{rank}:{pipe}"
    os.environ.update(variables(os.environ))
    os.register_at_fork(after_in_child=sitecustomize.refuse_process_groups)


def variables(environment: Mapping[Any, Any]) -> dict[str, str]:
    """What has to change in an environment for the guard to reach a new interpreter."""
    folders = os.fsdecode(environment.get("PYTHONPATH", "")).split(os.pathsep)
    others = [folder for folder in folders if folder not in ("", sitecustomize.FOLDER)]
    return {
        "PYTHONPATH": os.pathsep.join([sitecustomize.FOLDER, *others]),
        sitecustomize.VARIABLE: _parent,
        sitecustomize.GPU: _describe_gpu(),
    }


def _describe_gpu() -> str:
    if not node.current().gpu_count:
        return ""
    from .gpu import driver

    return json.dumps(driver.properties_of_model())


def guarding_subprocesses(original: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def start(*args: Any, **kwargs: Any) -> None:
        # The patch is there before the process is a rank.
        if not _parent:
            return original(*args, **kwargs)
        call = signature.bind(*args, **kwargs)
        given = call.arguments.get("env")
        given = os.environ if given is None else given
        environment = {os.fsdecode(name): value for name, value in given.items()}
        # A rank's `os.environ` does not show that real GPUs are hidden.
        call.arguments["env"] = environment | variables(environment) | {"CUDA_VISIBLE_DEVICES": ""}
        original(*call.args, **call.kwargs)

    return start
