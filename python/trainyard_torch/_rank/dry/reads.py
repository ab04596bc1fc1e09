"""The lines that have read a value that is unknown. A real run may go another way at them."""

from ... import _words as words
from ..._frames import Frame
from ..gpu import holders

_MOST_SHOWN = 5

# Each with what it was given, the latest last.
lines: dict[Frame, str] = {}


def note(given: str) -> None:
    line = Frame(*holders.describe_caller("")[1])
    lines.pop(line, None)
    lines[line] = given


def describe() -> str:
    """For the failure of a rank, with each line after a line break."""
    if not lines:
        return ""
    last = list(lines.items())[-_MOST_SHOWN:]
    return (
        "\nIn this dry run, these lines were given made-up values, which may be the cause:"
        + "".join(f"\n  {given} at {words.line(line)}" for line, given in last)
    )
