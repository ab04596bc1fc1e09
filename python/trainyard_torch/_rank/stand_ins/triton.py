"""Lets a module that defines Triton kernels be imported where Triton is not installed.

Launching a kernel raises, as it would read the made-up addresses of the GPU's tensors.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

from ..gpu.errors import unsupported

__version__ = "3.5.0"


def refuse_launch(kernel: Any, *args: Any, **kwargs: Any) -> NoReturn:
    """This also replaces the launch of the real Triton."""
    while hasattr(kernel, "fn"):
        kernel = kernel.fn
    raise unsupported(
        f"Triton's kernels, such as {kernel.__name__}. Choose the library's "
        "path that is written in PyTorch."
    )


class JITFunction:
    def __init__(self, fn: Any) -> None:
        functools.update_wrapper(self, fn)
        self.fn = fn

    def __getitem__(self, grid: object) -> Callable[..., NoReturn]:
        return self.run

    run = warmup = __call__ = refuse_launch


def jit(fn: Any = None, **options: Any) -> Any:
    return JITFunction if fn is None else JITFunction(fn)


def autotune(*args: Any, **kwargs: Any) -> Callable[[Any], Any]:
    return lambda kernel: kernel


heuristics = autotune


class Config:
    def __init__(
        self, kwargs: dict[str, Any], num_warps: int = 4, num_stages: int = 3, **options: Any
    ) -> None:
        vars(self).update(options, kwargs=kwargs, num_warps=num_warps, num_stages=num_stages)


class constexpr:
    """In a module, this only marks a constant for the kernels."""

    def __new__(cls, value: Any) -> Any:
        return value


def cdiv(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def next_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length() if number > 0 else 0


class _Unknown(type):
    """Any other name of Triton's. It may annotate, decorate and be inherited, but do nothing."""

    def __getattr__(cls, name: str) -> Any:
        return unknown(cls.__name__, name)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and inspect.isfunction(args[0]):
            return JITFunction(args[0])
        # Outside a kernel, the language only makes types, as in `tl.pointer_type(tl.int64)`.
        if cls.__name__.startswith("triton.language."):
            return cls
        raise unsupported(f"{cls.__name__}; it only lets Triton be imported")


@functools.cache
def unknown(owner: str, name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    # Its errors are named in `except` clauses.
    return _Unknown(f"{owner}.{name}", (Exception,), {})
