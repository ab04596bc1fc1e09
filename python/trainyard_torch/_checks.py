"""The checks that have names: faults for which a real cluster raises no error of its own."""

from collections.abc import Collection

from ._errors import CheckFailed

NAMES = (
    *("replicas", "in-flight", "same-data", "same-order", "order"),
    *("other-gpu", "tags", "file-race", "inexact-resume", "nothing-tested"),
)


def fail(check: str, message: str, allowed: Collection[str]) -> None:
    """Raises `CheckFailed`, unless the check is allowed. A rank uses `node.fail_check`."""
    if check not in allowed:
        raise failure(check, message)


def failure(check: str, message: str) -> CheckFailed:
    assert check in NAMES
    return CheckFailed(
        f"the check {check} has failed: {message}\n"
        f'If that is intended, turn it off with allow=["{check}"] (--allow {check}).',
        check,
    )
