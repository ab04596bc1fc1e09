"""A script as the function that ranks run."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from ._errors import InvalidInput


@dataclass(frozen=True)
class Script:
    # A script or a module, and its arguments.
    command: tuple[str, ...]
    is_module: bool
    resume_args: tuple[str, ...]

    def __call__(self) -> None:
        # This imports PyTorch, which takes seconds.
        from ._rank.script import run_as_main

        is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        run_as_main([*self.command, *self.resume_args * is_restart], self.is_module)


def script(
    path: str | os.PathLike[str], *args: object, resume_args: Iterable[object] = ()
) -> Script:
    """A function for `Cluster.run` and the searches, which runs a script as torchrun would.

    Args:
        path: The script.
        args: Its arguments, each of which is made a string.
        resume_args: These follow them at a restart.

    Raises:
        InvalidInput: If there is no such script.
    """
    if not isinstance(path, str | os.PathLike) or not os.path.exists(path):
        raise InvalidInput(f"there is no script {path}")
    if isinstance(resume_args, str) or not isinstance(resume_args, Iterable):
        raise InvalidInput(
            f'resume_args is {resume_args!r}; it must be a list such as ["--resume"]'
        )
    command = (os.path.abspath(path), *map(str, args))
    return Script(command, is_module=False, resume_args=tuple(map(str, resume_args)))
