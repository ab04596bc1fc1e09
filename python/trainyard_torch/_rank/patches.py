"""Replaces functions and classes in a rank's process. The caller's process is never patched."""

import sys
from types import ModuleType
from typing import Any

from .._frames import Owner, owner


class Patches:
    def __init__(self) -> None:
        self._replaced: dict[str, list[tuple[Any, Any]]] = {}

    def replace(self, holder: Any, name: str, new: Any) -> None:
        if isinstance(holder, ModuleType) and hasattr(holder, name):
            self._replaced.setdefault(name, []).append((getattr(holder, name), new))
        setattr(holder, name, new)

    def spread(self) -> None:
        """Also reaches the modules that have already done `from holder import name`.

        Those of the standard library and of this package keep the originals.
        """
        for module in list(sys.modules.values()):
            # `vars` and `isinstance` could make a lazy module load itself.
            if not issubclass(type(module), ModuleType):
                continue
            names = object.__getattribute__(module, "__dict__")
            held = self._replaced.keys() & names.keys()
            if held and owner(str(names.get("__file__") or "")) < Owner.PYTHON:
                for name in held:
                    for old, new in self._replaced[name]:
                        if names[name] is old:
                            names[name] = new
