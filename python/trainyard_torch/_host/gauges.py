"""What the ranks of one run have measured, over all its attempts."""

import collections
import zlib
from dataclasses import dataclass, field

from .._measures import Launch, Measures
from .._protocol import Call


@dataclass
class Gauges:
    # Those of the ranks' last attempts.
    measures: dict[int, Measures] = field(default_factory=dict)
    kernels: dict[int, list[Launch]] = field(default_factory=dict)
    # The rest is for dry runs, in which the simulator does not see the bytes of tensors.
    sent: collections.Counter[int] = field(default_factory=collections.Counter)
    received: collections.Counter[int] = field(default_factory=collections.Counter)
    # A hash of the kinds and sizes of each rank's calls.
    calls: collections.Counter[int] = field(default_factory=collections.Counter)

    def note_call(self, rank: int, call: Call) -> None:
        if call.true_sizes is not None and not call.key:
            self.sent[rank] += sum(call.true_sizes)
            self.received[rank] += call.true_received
            self.calls[rank] += zlib.crc32(f"{call.title} {call.traffic}".encode())
