"""The errors for what the simulated GPU cannot do, though a real one could."""

from collections.abc import Callable
from typing import Any, NoReturn


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(f"trainyard's simulated GPU does not support {what}")


def refusing(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise unsupported(what)

    return refuse


class UnsupportedAttribute(NotImplementedError, AttributeError):
    """`hasattr` gives False for it, so code that looks before it calls takes its other path."""


def missing(what: str) -> UnsupportedAttribute:
    return UnsupportedAttribute(*unsupported(what).args)
