"""`trainyard`: the crate's own program, with `plan` and `calibrate`."""

import signal
import sys

from ._native import run_command


def main() -> int:
    # Python's handler would wait for the program's end.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return run_command(sys.argv)
