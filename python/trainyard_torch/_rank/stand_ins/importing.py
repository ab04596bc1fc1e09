"""Serves our modules under the names of packages, and patches libraries as they are imported."""

import contextlib
import functools
import importlib.abc
import importlib.metadata
import inspect
import pathlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from .. import patching
from ..patching import Patch
from . import flash_attn, triton

_MODULES = ("flash_attn", "flash_attn.flash_attn_interface", "flash_attn.bert_padding", "triton")
_TREES = ("triton.language", "triton.runtime", "triton.testing")

# The modules of Triton that have been served so far.
_served_modules: list[str] = []


class Finder(importlib.metadata.DistributionFinder):
    """`patches` are applied just after the module that is their key has run."""

    def __init__(self, patches: Mapping[str, Sequence[Patch]], serves_triton: bool) -> None:
        self._patches = patches
        self._served = {"flash_attn": flash_attn} | ({"triton": triton} if serves_triton else {})

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        around: Callable[[], Any]
        if ours := self._served.get(name.partition(".")[0]):
            # Libraries take a missing module as a missing feature, and do without it.
            if name not in _MODULES and not name.startswith(_TREES):
                if _is_only_looking():
                    return None
                message = f"No module named {name!r} in trainyard's stand-in for the package"
                raise ModuleNotFoundError(message, name=name)
            return ModuleSpec(name, _Copying(ours), origin=ours.__file__, is_package=True)
        if name in self._patches:
            around = functools.partial(_patching_after, self._patches[name])
        elif name.startswith("torch.") and "triton" in self._served:
            around = _hiding_triton
        else:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Surrounded(spec.loader, around)
        return spec

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        """Libraries ask for a package's version before they import it."""
        wanted = getattr(context, "name", None)
        for name, module in self._served.items():
            if wanted is None or wanted.lower().replace("-", "_") == name:
                yield _Distribution(name, module.__version__)


def _is_only_looking() -> bool:
    """Whether the finder was asked by `importlib.util.find_spec`, which must not raise."""
    return any(frame.function == "find_spec" for frame in inspect.stack(context=0)[3:4])


class _Copying(importlib.abc.Loader):
    def __init__(self, ours: ModuleType) -> None:
        self._ours = ours

    def exec_module(self, module: ModuleType) -> None:
        names = vars(module)
        for name, value in vars(self._ours).items():
            if not name.startswith("_") or name in ("__version__", "__file__"):
                names[name] = value
        if self._ours is triton:
            _served_modules.append(module.__name__)
            names["__getattr__"] = functools.partial(_in_triton, module.__name__)


def _in_triton(module: str, name: str) -> Any:
    if name == "language":
        return importlib.import_module("triton.language")
    return triton.unknown(module, name)


class _Surrounded(SourceFileLoader):
    def __init__(self, loader: SourceFileLoader, around: Callable[[], Any]) -> None:
        super().__init__(loader.name, loader.path)
        self._around = around

    def exec_module(self, module: ModuleType) -> None:
        with self._around():
            super().exec_module(module)


@contextlib.contextmanager
def _patching_after(patches: Sequence[Patch]) -> Iterator[None]:
    yield
    patching.apply(patches)


@contextlib.contextmanager
def _hiding_triton() -> Iterator[None]:
    """PyTorch's compiler reaches deep into Triton when it is imported, if that is there."""
    modules: dict[str, Any] = sys.modules
    names = [name for name in ("triton", *_served_modules) if name in modules]
    hidden = {name: modules.pop(name) for name in dict.fromkeys(names)}
    modules["triton"] = None
    try:
        yield
    finally:
        modules.pop("triton", None)
        modules.update(hidden)


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, package: str, version: str) -> None:
        name = package.replace("_", "-")
        self._files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
            "top_level.txt": package,
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return pathlib.Path(__file__).parent / path
