"""Programs give gloo's bits on 2 ranks, where a sum has one order, and agree to rounding on 4."""

from collections.abc import Callable
from typing import Any

import gloo
import pytest
import torch
from programs import communication, training
from programs.common import programs_of

from trainyard_torch import Cluster

PROGRAMS = programs_of(communication) + programs_of(training)


def compare(size: int, program: Callable[[], object]) -> None:
    outputs = Cluster(size, fake_cuda=False, wall_limit=300).run(program).outputs
    found, expected = _leaves(outputs), _leaves(gloo.run(size, program))
    assert found
    for ours, theirs in zip(found, expected, strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs
        elif size == 2:
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        elif theirs.dtype in (torch.float16, torch.bfloat16):
            # gloo rounds after each of its three steps.
            torch.testing.assert_close(ours, theirs, rtol=2 * torch.finfo(ours.dtype).eps, atol=0)
        else:
            tolerance = 1e-4 if "compression" in program.__name__ else 1e-5
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value]


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("program", PROGRAMS)
def test_pytorch(program: Callable[[], object], size: int) -> None:
    compare(size, program)


@pytest.mark.parametrize(
    "program", [p for p in programs_of(communication) if p is not communication.background_threads]
)
def test_no_schedule_changes_a_result(program: Callable[[], object]) -> None:
    cluster = Cluster(2)
    expected = repr(cluster.run(program).outputs)

    def check(run: Any) -> None:
        assert repr(run.outputs) == expected

    assert cluster.explore(3, program, check).runs == 3
