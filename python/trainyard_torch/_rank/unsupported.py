"""The errors for what a cluster could do, and trainyard cannot."""

from collections.abc import Callable
from typing import Any, NoReturn


def unsupported(what: str, by: str = "trainyard") -> NotImplementedError:
    return NotImplementedError(f"{by} does not support {what}")


def refusing(what: str, by: str = "trainyard") -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise unsupported(what, by)

    return refuse
