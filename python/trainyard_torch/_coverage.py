"""Carries the lines that ranks run back to coverage.py, if that measures the caller."""

import copy
import sys
from collections.abc import Iterable
from typing import Any


def _running() -> Any:
    coverage = sys.modules.get("coverage")
    return coverage.Coverage.current() if coverage and hasattr(coverage, "Coverage") else None


class Measurement:
    """A forked rank's own measurement, in memory. The caller's would write to the caller's file."""

    def __init__(self) -> None:
        self._own = None
        if inherited := _running():
            self._own = type(inherited)(data_file=None, config_file=False)
            self._own.config = copy.copy(inherited.config)
            self._own.config.disable_warnings = [
                *inherited.config.disable_warnings,
                *("no-data-collected", "module-not-imported", "module-not-measured"),
            ]
            self._own.start()

    def finish(self) -> bytes | None:
        if self._own is None:
            return None
        self._own.stop()
        return self._own.get_data().dumps()


def merge(measurements: Iterable[bytes]) -> None:
    if running := _running():
        for measurement in measurements:
            data = sys.modules["coverage"].CoverageData(no_disk=True)
            data.loads(measurement)
            running.get_data().update(data)
