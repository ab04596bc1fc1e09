"""Runs PyTorch's own distributed tests in the simulator: python benches/pytorch_suite.py [name ...]

PyTorch's wheel carries them, and they need the package `expecttest`. Each case runs on 3 ranks, as
it does in PyTorch's own CI. One that fails here is also run on gloo.
"""

import collections
import contextlib
import io
import os
import sys
import unittest
from functools import partial
from pathlib import Path

SIZE = 3
os.environ.update(BACKEND="gloo", WORLD_SIZE=str(SIZE), TEMP_DIR="")

import torch  # noqa: E402
from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402

import trainyard_torch as trainyard  # noqa: E402

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import gloo  # noqa: E402
from programs.common import join  # noqa: E402

SKIPS = {skip.exit_code for skip in suite.TEST_SKIPS.values()}

# Most cases also look for gloo's own events in PyTorch's profiler. This turns that part off.
suite.PROFILING_SUPPORTED_BACKENDS.clear()


class Cases(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    pass


def run_case(name: str) -> str:
    """What the suite does in each of the processes that it starts."""
    folder = os.environ["TEMP_DIR"] = os.environ["TRAINYARD_DIR"]
    for part in ("barrier", "test_dir"):
        Path(folder, part).mkdir(exist_ok=True)
    case = Cases(name)
    case.rank, _ = join()
    case.file_name = f"{folder}/store"
    torch.manual_seed(1234)
    try:
        case._barrier()
        getattr(case, name)()
        case._barrier()
    except unittest.SkipTest:
        return "skipped"
    except SystemExit as exit:
        if exit.code not in SKIPS:
            raise
        return "skipped"
    return "passed"


def outcome(name: str) -> str:
    if {"__unittest_skip__", "_skipped_reason"} & vars(getattr(Cases, name)).keys():
        return "skipped"
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            return max(trainyard.Cluster(SIZE, fake_cuda=False).run(run_case, name).outputs)
    except trainyard.Error as error:
        print(name, *str(error).splitlines(), sep="\n    ", flush=True)
    try:
        gloo.run(SIZE, partial(run_case, name), timeout=30)
    except AssertionError:
        print("    It fails on gloo too.", flush=True)
        return "failed, also on gloo"
    return "failed"


def main() -> None:
    names = sys.argv[1:] or unittest.defaultTestLoader.getTestCaseNames(Cases)
    print(f"PyTorch {torch.__version__}:", dict(collections.Counter(map(outcome, names))))


if __name__ == "__main__":
    main()
