"""Finds the libraries that a script imports before it does anything else.

Any other statement could change what an import does, as by setting a variable or `sys.path`.
"""

import ast
import importlib.util
import sys
import warnings
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import NamedTuple

from ..._frames import Owner, owner


class Import(NamedTuple):
    """`from module import names`, or without names `import module`."""

    module: str
    names: tuple[str, ...] = ()


class _EndOfImports(Exception):
    pass


def imports_of(script: str, is_module: bool) -> list[Import]:
    """The user's own modules are read and not run. `sys.path` must be as the script finds it."""
    walk = _Walk()
    try:
        if is_module:
            walk.main_module(script)
        else:
            walk.file(script, package="")
    # The rank will run into what is wrong, and report it.
    except (_EndOfImports, ImportError, OSError, SyntaxError, ValueError, RecursionError):
        pass
    return walk.found


class _Walk:
    def __init__(self) -> None:
        self.found: list[Import] = []
        self._seen: set[str] = set()

    def main_module(self, name: str) -> None:
        if package := name.rpartition(".")[0]:
            self._module(Import(package))
        for spec in _specs(name):
            if spec.name == name and spec.origin and spec.submodule_search_locations is None:
                self.file(spec.origin, package)

    def file(self, path: str, package: str) -> None:
        # A pipe could be read only once.
        if not Path(path).is_file():
            raise _EndOfImports
        # Each rank warns of an invalid escape itself.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            statements = ast.parse(Path(path).read_bytes()).body
        for statement in statements:
            match statement:
                case ast.Import(names=names):
                    for alias in names:
                        self._module(Import(alias.name))
                case ast.ImportFrom(module=module, names=names, level=level):
                    name = importlib.util.resolve_name("." * level + (module or ""), package)
                    self._module(Import(name, tuple(alias.name for alias in names)))
                case ast.Expr(value=ast.Constant()) | ast.FunctionDef() | ast.ClassDef():
                    pass
                case _:
                    raise _EndOfImports

    def _module(self, wanted: Import) -> None:
        if not _is_users(wanted.module.partition(".")[0]):
            return self.found.append(wanted)
        # Any of the names may be a module.
        for name in (wanted.module, *(f"{wanted.module}.{name}" for name in wanted.names)):
            for spec in _specs(name):
                if spec.origin and spec.name not in self._seen:
                    self._seen.add(spec.name)
                    self.file(spec.origin, spec.parent or "")


def _is_users(name: str) -> bool:
    if module := sys.modules.get(name):
        spec = getattr(module, "__spec__", None)
    else:
        spec = importlib.util.find_spec(name)
    if spec is None:
        raise _EndOfImports
    files = [spec.origin] if spec.has_location else spec.submodule_search_locations or []
    return any(owner(str(file)) == Owner.USER for file in files)


def _specs(name: str) -> Iterator[ModuleSpec]:
    """Those of the module's packages and its own, as far as they exist."""
    folders: Sequence[str] | None = sys.path
    prefix = ""
    for part in name.split("."):
        # With its full name, a namespace package would look for its parent in `sys.modules`.
        if not folders or not (spec := PathFinder.find_spec(part, folders)):
            return
        spec.name = prefix + part
        yield spec
        prefix = f"{spec.name}."
        folders = list(spec.submodule_search_locations or [])
