"""A rank in a new interpreter."""

import contextlib
import os
import pickle
import sys

from .._channel import Channel
from . import main


def run(descriptor: int, memory: int) -> None:
    os.set_inheritable(descriptor, False)
    os.set_inheritable(memory, False)
    with contextlib.closing(Channel(os.dup(descriptor))) as host:
        setup, sys.argv, pickled, fakes_cuda = host.receive()
    # Unpickling imports the user's modules, whose errors are the rank's like any other.
    program = main.Program(lambda: pickle.loads(pickled)(), fakes_cuda)
    main.prepare(program)
    main.run(program, setup, descriptor, memory)
    os._exit(0)
