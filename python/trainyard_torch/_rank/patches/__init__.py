"""All that a rank replaces in PyTorch and CPython, and all the private names that it relies on.

A new version of either breaks this folder first. `tests/test_patches.py` checks that each target
exists, and that no other file replaces anything or uses a private name.

A section imports the modules that hold its replacements only inside its `table`, as they in turn
use the section's other functions.
"""

from ..patching import Patch
from . import backends, dry, gpu, processes, stand_ins, training

# The versions of PyTorch on which the tests have been run.
TESTED_VERSIONS = ("2.10", "2.14", "2.16")


def table(fakes_cuda: bool, is_dry: bool) -> list[Patch]:
    for_libraries = dry.of_libraries() if is_dry else {}
    for_gpus = [*gpu.table(), *stand_ins.table(for_libraries)] if fakes_cuda else []
    for_gpus += dry.table() if is_dry else []
    return [*backends.table(), *processes.table(), *training.table(), *for_gpus]
