"""The exceptions."""


class Error(Exception):
    """A run has failed. The message names the ranks and their lines."""

    def _surround(self, before: str = "", after: str = "") -> "Error":
        """Adds lines to the message, and keeps the class and the attributes."""
        self.args = ("\n".join(filter(None, [before, str(self), after])),)
        return self


class Deadlock(Error):
    """No rank can go on."""


class Mismatch(Error):
    """Ranks disagree on a collective, or on the type or size of a message."""


class Diverged(Error):
    """Two runs that should give the same results do not."""


class TimeLimit(Error):
    """The run has passed `time_limit`, or a rank has passed `wall_limit`."""


class InvalidInput(Error, ValueError):
    """A setting or an argument makes no sense."""


class RankFailed(Error):
    """A rank has raised an exception, has exited with an error or was killed."""

    rank: int
    traceback: str
    """As Python prints it; empty if the rank did not raise."""

    def __init__(self, message: str, rank: int = -1, traceback: str = "") -> None:
        super().__init__(message)
        self.rank = rank
        self.traceback = traceback


class CheckFailed(Error):
    """The program does something that a real cluster lets pass, and that is usually a bug."""

    check: str
    """Its name, which `allow` takes."""

    def __init__(self, message: str, check: str = "") -> None:
        super().__init__(message)
        self.check = check
