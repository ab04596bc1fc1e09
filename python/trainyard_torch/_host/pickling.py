"""Pickles a function for a new interpreter, which has only the caller's `sys.path`."""

import contextlib
import sys
from collections.abc import Sequence
from types import ModuleType

import cloudpickle

from .._frames import Owner, owner


def dumps(function: object) -> bytes:
    """pytest's `--import-mode=importlib` loads modules by file, so their code has to go along."""
    registered = cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as exits:
        for name, module in list(sys.modules.items()):
            if name not in registered and _is_loaded_by_file(name, module):
                cloudpickle.register_pickle_by_value(module)
                exits.callback(cloudpickle.unregister_pickle_by_value, module)
        return cloudpickle.dumps(function)


def _is_loaded_by_file(name: str, module: object) -> bool:
    # `vars` wakes no module that imports lazily.
    names = vars(module) if type(module) is ModuleType else {}
    file = names.get("__file__")
    if names.get("__name__") != name or not isinstance(file, str) or owner(file) != Owner.USER:
        return False
    return not _can_be_imported(name)


def _can_be_imported(name: str) -> bool:
    """`importlib.util.find_spec` would answer from `sys.modules`."""
    finders = [each for each in sys.meta_path if hasattr(each, "find_spec")]
    parts = name.split(".")
    path: Sequence[str] | None = None
    for length in range(1, len(parts) + 1):
        specs = (finder.find_spec(".".join(parts[:length]), path) for finder in finders)
        if not (spec := next(filter(None, specs), None)):
            return False
        path = spec.submodule_search_locations or []
    return True
