"""One table holds all that is replaced, and its folder alone uses private names of others."""

import ast
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch

import trainyard_torch
from trainyard_torch._rank import patches, patching

PACKAGE = Path(trainyard_torch.__file__).parent
OTHER_FILES = sorted(set(PACKAGE.rglob("*.py")) - set(Path(patches.__file__).parent.rglob("*")))
TABLE = [patch for patch in patches.table(fakes_cuda=True, is_dry=True) if patch.applies]
TARGETS = [target for patch in TABLE for target in patch.targets.split()]
OPTIONAL = {target for patch in TABLE if patch.may_be_missing for target in patch.targets.split()}

# Both patches of each call the original, so neither undoes the other.
WRAPPED_TWICE = {
    "torch.nn.parallel.DistributedDataParallel.__init__",
    "os.putenv",
    "torch.UntypedStorage.copy_",
    "subprocess.Popen.__init__",
}
# Python documents these, in spite of their underscores.
DOCUMENTED = {"_exit", "_replace"}
# These are members of our own classes that other files use.
OURS = {"_check_determinism", "_crash_everywhere", "_settings", "_surround"}
OURS |= {"_details", "_simulator", "_session"}
# A program is meant to set these.
VARIABLES = {"sys.argv", "sys.stdin", "sys.stdout", "sys.stderr"}


@pytest.mark.parametrize("target", TARGETS)
def test_a_target_exists_and_is_patched_once(target: str) -> None:
    holder, name = patching.find(target, target in OPTIONAL)
    # Every class inherits an `__init__`, so a class has to define that itself.
    assert name != "__init__" or name in vars(holder)
    assert TARGETS.count(target) == (2 if target in WRAPPED_TWICE else 1)


def test_a_missing_target_is_named() -> None:
    with pytest.raises(ImportError, match="replace torch.cuda.is_gone, which"):
        patching.apply([patching.Patch("torch.cuda.is_gone", patching.by(None), "")])


def is_private(name: str) -> bool:
    return bool(re.fullmatch(r"_\w*[a-zA-Z0-9]", name))


def private_names(source: str) -> Iterator[str]:
    nodes = list(ast.walk(ast.parse(source)))
    own_classes = {node.name for node in nodes if isinstance(node, ast.ClassDef)}
    allowed = DOCUMENTED | OURS | own_classes
    for node in nodes:
        names: list[str] = []
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            names = [node.attr]
        elif isinstance(node, ast.Import):
            names = [part for alias in node.names for part in alias.name.split(".")]
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            names = [*str(node.module).split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names = re.split("[./:]", node.value)
        yield from (name for name in names if is_private(name) and name not in allowed)


def replacements(source: str) -> Iterator[str]:
    """The assignments to members of anything that is imported from outside the package."""
    nodes = list(ast.walk(ast.parse(source)))
    foreign = {
        (alias.asname or alias.name).partition(".")[0]
        for node in nodes
        if isinstance(node, ast.Import) or isinstance(node, ast.ImportFrom) and node.level == 0
        for alias in node.names
    }
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            changed: ast.expr = node
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "setattr":
            changed = node.args[0]
        else:
            continue
        used = {name.id for name in ast.walk(changed) if isinstance(name, ast.Name)}
        if used & foreign and ast.unparse(changed) not in VARIABLES:
            yield ast.unparse(changed)


def test_no_other_file_uses_a_private_name_or_replaces_anything() -> None:
    assert len(OTHER_FILES) > 20
    for file in OTHER_FILES:
        assert [*private_names(file.read_text()), *replacements(file.read_text())] == [], file


def test_no_class_of_ours_names_a_private_member_of_pytorchs() -> None:
    classes = 0
    for file in OTHER_FILES:
        if file.stem.startswith("__"):
            continue
        name = ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts)
        for cls in vars(importlib.import_module(name)).values():
            if not inspect.isclass(cls) or cls.__module__ != name:
                continue
            bases = [base for base in cls.__mro__ if base.__module__.startswith(torch.__name__)]
            theirs = {member for base in bases for member in dir(base) if is_private(member)}
            assert not theirs & set(re.findall(r"\w+", inspect.getsource(cls))), cls
            classes += bool(bases)
    assert classes > 5


@pytest.mark.parametrize(
    "source",
    [
        "torch._C.Future",
        "sys._getframe(1)",
        "import torch._dynamo",
        "from torch.distributed import _tools",
        "getattr(tensor, '_local_tensor')",
        "import time; time.sleep = print",
        "import torch.distributed as dist; getattr(dist, name).__init__ = print",
        "from torch import cuda; setattr(cuda, 'init', print)",
    ],
)
def test_the_search_for_private_names_and_replacements_finds_them(source: str) -> None:
    assert [*private_names(source), *replacements(source)]
