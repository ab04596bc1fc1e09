"""A tensor is copied four times on its way: into shared memory, out of it, and the same way back.

The kernel counts for us. A copy by a system call shows in the bytes that a process reads and
writes, and a copy into memory of its own shows in the pages that it touches for the first time.
"""

import ctypes
import json
import mmap
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
from programs.common import join, join_nccl

from trainyard_torch import Cluster

SIZE = 3
ELEMENTS = 1 << 20
PR_SET_THP_DISABLE = 41

# Each case is a call on `one` tensor and on `many`, which has a row for each rank. The numbers say
# how many times the size of `one` all ranks send, and receive.
CASES: dict[str, tuple[Callable[[Any, Any], object], int, int]] = {
    "all_reduce": (lambda one, many: dist.all_reduce(one), 3, 3),
    "average": (lambda one, many: dist.all_reduce(one, dist.ReduceOp.AVG), 3, 3),
    "premul_sum": (lambda one, many: dist.all_reduce(one, dist._make_nccl_premul_sum(0.5)), 3, 3),
    "channels_last": (
        lambda one, many: dist.all_reduce(one.view(4, 16, -1, 16).permute(0, 3, 1, 2)),
        3,
        3,
    ),
    "reduce": (lambda one, many: dist.reduce(one, 1), 3, 1),
    "reduce_scatter": (lambda one, many: dist.reduce_scatter(one, list(many)), 9, 3),
    "reduce_scatter_tensor": (lambda one, many: dist.reduce_scatter_tensor(one, many), 9, 3),
    "broadcast": (lambda one, many: dist.broadcast(one, 1), 1, 2),
    "all_gather": (lambda one, many: dist.all_gather(list(many), one), 3, 9),
    "all_gather_into_tensor": (lambda one, many: dist.all_gather_into_tensor(many, one), 3, 9),
    "gather": (lambda one, many: dist.gather(one, at_root(many), 0), 3, 3),
    "scatter": (lambda one, many: dist.scatter(one, at_root(many), 0), 3, 3),
    "all_to_all": (lambda one, many: dist.all_to_all_single(many, many), 9, 9),
    "chain": (lambda one, many: chain(one, many), 12, 12),
    "send": (lambda one, many: pass_on(one), 2, 2),
}


def at_root(many: Any) -> Any:
    return None if dist.get_rank() else list(many)


def chain(one: Any, many: Any) -> None:
    dist.reduce_scatter_tensor(one, many, async_op=True)
    dist.all_gather_into_tensor(many, one, async_op=True).wait()


def pass_on(one: Any) -> None:
    rank = dist.get_rank()
    if rank > 0:
        dist.recv(one, rank - 1)
    if rank + 1 < SIZE:
        dist.send(one, rank + 1)


def counts(pid: int) -> Any:
    """The bytes that a process has read, written, and touched for the first time."""
    io = dict(line.split(": ") for line in Path(f"/proc/{pid}/io").read_text().splitlines())
    faults = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[7])
    return torch.tensor([int(io["rchar"]), int(io["wchar"]), faults * mmap.PAGESIZE], device="cpu")


def measure(host: int) -> dict[str, Any]:
    """For each case, the counts of the host and of this rank, in sizes of a tensor."""
    join_nccl()
    one = torch.ones(ELEMENTS)
    many = torch.ones(SIZE, ELEMENTS)
    found = {}
    # The first round touches the shared memory, and whatever else is made only once.
    for name, (call, _, _) in 2 * list(CASES.items()):
        dist.barrier()
        before = torch.stack([counts(host), counts(os.getpid())])
        dist.barrier()
        call(one, many)
        dist.barrier()
        after = torch.stack([counts(host), counts(os.getpid())])
        found[name] = ((after - before) / one.nbytes).tolist()
    return found


@pytest.fixture(scope="module")
def measured() -> Any:
    # Every large allocation then gets pages of its own, and never those of an earlier one.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    return json.loads(subprocess.check_output([sys.executable, __file__], env=environment))


@pytest.mark.parametrize("name", CASES)
def test_a_tensor_is_copied_four_times(name: str, measured: Any) -> None:
    _, sent, received = CASES[name]
    for of_rank in measured:
        host, rank = of_rank[name]
        # The host reads what is sent into new memory, and writes what is received from there.
        assert host == pytest.approx([sent, received, sent], abs=0.25)
        # A rank copies only between its tensors and the shared memory.
        assert rank == pytest.approx([0, 0, 0], abs=0.25)


def test_calls_under_way_keep_their_own_data_whatever_its_layout() -> None:
    def layouts(rank: int) -> list[Any]:
        values = torch.arange(24.0).view(4, 6) + 100 * rank
        waves = torch.complex(values, values + 1)
        odd_bytes = values.to(torch.int8)[0, :3]
        return [odd_bytes, waves.t(), waves.conj().imag, values[:0], values.double()[:, ::2]]

    def program() -> list[Any]:
        # No rule of this backend is known, so it takes every layout.
        rank, _ = join("mpi")
        # The large tensor makes the shared memory grow while the others are in it.
        tensors = [*layouts(rank), torch.full((ELEMENTS,), rank + 1.0)]
        works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
        dist.barrier()
        torch.testing.assert_close(tensors[:-1], layouts(rank))
        for work in reversed(works):
            work.wait()
        return tensors

    expected = [one + other for one, other in zip(layouts(0), layouts(1), strict=True)]
    expected.append(torch.full((ELEMENTS,), 3.0))
    torch.testing.assert_close(
        Cluster(2, fake_cuda=False).run(program).outputs, [expected, expected]
    )


if __name__ == "__main__":
    # One huge page would count as one small page.
    ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    print(json.dumps(Cluster(SIZE, fake_cuda=True).run(measure, os.getpid()).outputs))
