"""Reads the statements round a line of the user's."""

import ast
import functools
import linecache
import warnings
from typing import TypeVar

from ._frames import Frame

Node = TypeVar("Node", bound=ast.stmt | ast.expr)


def enclosing(frame: Frame, *kinds: type[Node]) -> list[Node]:
    """The nodes of these kinds that have the frame's line, innermost first, within its function."""
    found: list[Node] = []
    for node in ast.walk(_tree(frame.file)):
        if isinstance(node, ast.stmt | ast.expr):
            if node.lineno <= frame.line <= (node.end_lineno or 0):
                if isinstance(node, ast.FunctionDef):
                    found.clear()
                elif isinstance(node, kinds):
                    found.append(node)
    return found[::-1]


@functools.lru_cache(maxsize=16)
def _tree(file: str) -> ast.AST:
    try:
        # Python has warned of this file's faults once already.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return ast.Pass(lineno=0, end_lineno=0)
