"""Applies patches in a rank's process. The caller's process is never patched."""

import pkgutil
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NamedTuple

from .._frames import Owner, owner

# It is given the original, and makes what takes its place.
Replacement = Callable[[Any], Any]


class Patch(NamedTuple):
    # The full names of functions or classes, with spaces between them.
    targets: str
    replacement: Replacement
    reason: str
    applies: bool = True


def by(new: object) -> Replacement:
    """A replacement that has no use for the original."""
    return lambda original: new


def find(target: str) -> tuple[Any, str]:
    """The module or class that holds a target, and the target's name in it."""
    path, _, name = target.rpartition(".")
    holder = pkgutil.resolve_name(path)
    if not hasattr(holder, name):
        raise ImportError(f"trainyard has to replace {target}, which this version does not have")
    return holder, name


def apply(patches: Iterable[Patch]) -> None:
    in_modules: dict[str, list[tuple[Any, Any]]] = {}
    for patch in patches:
        for target in patch.targets.split() if patch.applies else []:
            holder, name = find(target)
            old = getattr(holder, name)
            new = patch.replacement(old)
            setattr(holder, name, new)
            if isinstance(holder, ModuleType):
                in_modules.setdefault(name, []).append((old, new))
    _spread(in_modules)


def _spread(replaced: dict[str, list[tuple[Any, Any]]]) -> None:
    """Also reaches the modules that have already done `from holder import name`.

    Those of the standard library and of this package keep the originals.
    """
    for module in list(sys.modules.values()):
        # `vars` and `isinstance` could make a lazy module load itself.
        if not issubclass(type(module), ModuleType):
            continue
        names = object.__getattribute__(module, "__dict__")
        held = replaced.keys() & names.keys()
        if held and owner(str(names.get("__file__") or "")) < Owner.PYTHON:
            for name in held:
                for old, new in replaced[name]:
                    if names[name] is old:
                        names[name] = new
