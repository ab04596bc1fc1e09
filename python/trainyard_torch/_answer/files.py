"""The files of `--json` and `--report`."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from .._errors import Error, InvalidInput
from .._results import Run
from .._settings import Settings
from . import page


class Files:
    """A wrong path is refused before the run, which may be long."""

    def __init__(self, command: str, json_file: str | None, page_file: str | None) -> None:
        self._command = command
        self._json = json_file
        self._page = page_file
        for file in (json_file, page_file):
            if file is None:
                continue
            if os.path.isdir(file) or not file or not os.path.isdir(os.path.dirname(file) or "."):
                raise InvalidInput(
                    f"{file!r} cannot be written: it is no file in a folder that exists"
                )
            if not os.access(
                file if os.path.exists(file) else os.path.dirname(file) or ".", os.W_OK
            ):
                raise InvalidInput(f"{file!r} cannot be written: permission is denied")

    def write_pass(self, verdict: str, run: Run[None], settings: Settings) -> None:
        names = [field.name for field in dataclasses.fields(run) if field.repr]
        fields = {name: getattr(run, name) for name in names if name != "outputs"}
        fields.update(ranks=settings.size, assumptions=run._details.assumptions)
        self._write({"passed": True} | fields, page.of_pass(self._command, verdict, run, settings))

    def write_failure(self, error: Error) -> None:
        """Whatever an earlier run has left in the files must not be taken for this one's answer."""
        fields = {"passed": False, "error": type(error).__name__, "message": str(error)}
        self._write(fields, page.of_failure(self._command, error))

    def _write(self, fields: dict[str, Any], html: str) -> None:
        for file, contents in ((self._json, json.dumps(fields, indent=2)), (self._page, html)):
            try:
                if file is not None:
                    Path(file).write_text(contents + "\n", encoding="utf-8", errors="replace")
            except OSError as error:
                raise InvalidInput(f"{file!r} cannot be written: {error.strerror}") from None
