"""The pipe through which a child of a rank says that it has been refused something."""

import contextlib
import os
import select
import uuid

from .. import _words as words
from .._errors import RankFailed
from .._frames import most_telling, parse_frames


class Refusals:
    def __init__(self, folder: str) -> None:
        self.path = os.path.join(folder, uuid.uuid4().hex)
        os.mkfifo(self.path, 0o600)
        # With a writer of its own, the pipe does not end when a child closes it.
        self.descriptor = os.open(self.path, os.O_RDWR | os.O_NONBLOCK)

    def error(self) -> RankFailed:
        report = os.read(self.descriptor, select.PIPE_BUF).partition(b"\0")[0]
        rank, what, stack = os.fsdecode(report).split("\n", 2)
        place = words.indented_place(most_telling(parse_frames(stack)))
        return RankFailed(
            f"rank {rank} has started a process that {what}, which trainyard cannot simulate"
            f"{place}\n"
            "Let trainyard start the ranks, with one of these commands:\n"
            "  trainyard-run --nproc-per-node N script.py    for a script that reads RANK, as "
            "under torchrun\n"
            "  trainyard-run --gpus-per-node N script.py     for one that calls "
            "torch.multiprocessing.spawn",
            int(rank),
        )

    def close(self) -> None:
        os.close(self.descriptor)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path)
