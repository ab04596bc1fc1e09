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
    # Whether only some builds or versions have the targets. In others, they are added.
    may_be_missing: bool = False


def by(new: object) -> Replacement:
    """A replacement that has no use for the original."""
    return lambda original: new


def find(target: str, may_be_missing: bool = False) -> tuple[Any, str]:
    """The module or class that holds a target, and the target's name in it."""
    path, _, name = target.rpartition(".")
    holder = pkgutil.resolve_name(path)
    if not may_be_missing and not hasattr(holder, name):
        raise ImportError(f"trainyard has to replace {target}, which this version does not have")
    return holder, name


def apply(patches: Iterable[Patch]) -> None:
    in_modules: dict[str, list[tuple[Any, Any]]] = {}
    for patch in patches:
        for target in patch.targets.split() if patch.applies else []:
            holder, name = find(target, patch.may_be_missing)
            old = getattr(holder, name, None)
            new = patch.replacement(old)
            setattr(holder, name, new)
            if isinstance(holder, ModuleType) and callable(old):
                in_modules.setdefault(name, []).append((old, new))
    _spread(in_modules)


def names_in(module: object) -> dict[str, Any]:
    """`vars` and `isinstance` could make a lazy module load itself."""
    is_module = issubclass(type(module), ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


def _spread(replaced: dict[str, list[tuple[Any, Any]]]) -> None:
    """Also reaches the modules that have already done `from holder import name`.

    Those of the standard library and of this package keep the originals. So do compiled modules,
    in which `pickle` looks for the classes that they define.
    """
    for module in list(sys.modules.values()):
        names = names_in(module)
        held = replaced.keys() & names.keys()
        file = str(names.get("__file__") or "")
        if held and owner(file) < Owner.PYTHON and not file.endswith(".so"):
            for name in held:
                for old, new in replaced[name]:
                    if names[name] is old:
                        names[name] = new
