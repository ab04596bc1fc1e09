"""The factor on a rank's kernels: its slowdown as a straggler, and noise."""

import random

from .._protocol import Setup
from .timeline import host

_random = random.Random()
_slowdown = 1.0
_sigma = 0.0


def start(setup: Setup) -> None:
    global _slowdown, _sigma
    _slowdown = setup.slowdown
    _sigma = setup.noise
    _random.seed(setup.seed)
    draw()


def draw() -> None:
    """It holds until the next call or step. A draw for each kernel would average out."""
    host.pace = _slowdown * (_random.lognormvariate(-(_sigma**2) / 2, _sigma) if _sigma else 1)
