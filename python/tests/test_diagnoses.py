"""Each faulty program fails with a message that gives the line marked `# here`."""

import ctypes
import importlib
import inspect
import itertools
import os
import re
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
from programs.common import WIDTH, join, join_nccl, network, own, sgd, train
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from trainyard_torch import Cluster, Deadlock, Error, Mismatch, RankFailed, TimeLimit, spend

Program = Callable[[], object]
CASES: list[Any] = []


def fails(kind: type[Error], *phrases: str, **settings: Any) -> Callable[[Program], Program]:
    def register(program: Program) -> Program:
        CASES.append(pytest.param(program, kind, phrases, settings, id=program.__name__))
        return program

    return register


@fails(Deadlock, "rank 1 waits in all_reduce", "ranks 0, 2 have returned", "model.join()")
def one_batch_more() -> None:
    rank, _ = join()
    model = DistributedDataParallel(network())
    train(model, sgd(model), rank, steps=2 + (rank == 1))  # here


@fails(Mismatch, "rank 0 calls all_reduce #0 (MAX, torch.int64[2])", "ranks 1-2 call barrier")
def metric_on_one_rank() -> None:
    if join()[0] == 0:
        dist.all_reduce(torch.arange(2), dist.ReduceOp.MAX)  # here
    dist.barrier()  # here


@fails(Mismatch, "torch.float32[3]", "torch.int32[3]", "same dtype")
def other_dtype() -> None:
    dist.broadcast(torch.ones(3, dtype=torch.int32 if join()[0] else torch.float32), 0)  # here


@fails(Mismatch, "src=0", "src=2")
def each_its_own_root() -> None:
    dist.broadcast(torch.ones(3), join()[0])  # here


@fails(Mismatch, "all_gather_object's all_gather", "broadcast_object_list's broadcast")
def other_objects() -> None:
    if join()[0]:
        dist.all_gather_object([None] * 3, 1)  # here
    dist.broadcast_object_list([1])  # here


@fails(
    Mismatch, "calls send (dst=1, tag=0, torch.float32[4])", "recv (src=0, tag=0, torch.float32[5])"
)
def message_of_other_size() -> None:
    rank, _ = join()
    if rank == 0:
        dist.send(torch.ones(4), 1)  # here
    if rank == 1:
        dist.recv(torch.ones(5), 0)  # here


@fails(Mismatch, "sending [2, 2, 2] elements and receiving [1, 1, 1]")
def splits_that_do_not_fit() -> None:
    rank, _ = join()
    dist.all_to_all_single(torch.ones(3), torch.ones(6 if rank == 2 else 3))  # here


@fails(Deadlock, "rank 2 waits in send (dst=0", "batch_isend_irecv")
def all_send_first() -> None:
    rank, size = join()
    dist.send(torch.ones(1), (rank + 1) % size)  # here


@fails(Deadlock, "waits in irecv (src=0, tag=2", "waiting at", "Nobody has received rank 0's send")
def wrong_tag() -> None:
    rank, _ = join()
    if rank == 0:
        dist.send(torch.ones(1), 1, tag=1)  # here
    if rank == 1:
        work = dist.irecv(torch.ones(1), 0, tag=2)  # here
        work.wait()  # here


def exchange_in_turns(rank: int) -> None:
    """This makes the communicator of ranks 0 and 1."""
    (dist.send if rank else dist.recv)(torch.ones(1), 1 - rank)


@fails(Deadlock, "rank 0 waits in isend (dst=1", "in order", "one batch_isend_irecv")
def both_isend_first_on_nccl() -> None:
    rank, _ = join_nccl()
    if rank < 2:
        sent = dist.isend(torch.ones(1), 1 - rank)  # here
        received = dist.irecv(torch.ones(1), 1 - rank)
        sent.wait()  # here
        received.wait()


@fails(Deadlock, "rank 0 waits in isend (dst=1", "behind irecv (src=1")
def both_irecv_first_on_nccl() -> None:
    rank, _ = join_nccl()
    if rank < 2:
        exchange_in_turns(rank)
        dist.irecv(torch.ones(1), 1 - rank)  # here
        dist.isend(torch.ones(1), 1 - rank).wait()  # here


@fails(Deadlock, "rank 2 waits in isend (dst=0", "first call blocks")
def ring_of_first_messages_on_nccl() -> None:
    rank, size = join_nccl()
    sent = dist.isend(torch.ones(1), (rank + 1) % size)  # here
    dist.recv(torch.ones(1), (rank - 1) % size)
    sent.wait()


@fails(Deadlock, "rank 2 has returned", "call barrier() first")
def first_batch_of_some_ranks_on_nccl() -> None:
    rank, _ = join_nccl()
    if rank < 2:
        operation = dist.P2POp(dist.isend if rank else dist.irecv, torch.ones(1), 1 - rank)
        dist.batch_isend_irecv([operation])  # here


@fails(Deadlock, "can only be received in a batch")
def batch_on_one_side_on_nccl() -> None:
    rank, _ = join_nccl()
    dist.barrier()
    if rank == 0:
        dist.batch_isend_irecv([dist.P2POp(dist.isend, torch.ones(1), 1)])[0].wait()  # here
    if rank == 1:
        dist.recv(torch.ones(1), 0)  # here


@fails(Deadlock, "rank 0 waits in all_reduce #1", "behind batch_isend_irecv")
def receive_across_a_collective_on_nccl() -> None:
    rank, _ = join_nccl()
    dist.barrier()
    if rank == 0:
        dist.batch_isend_irecv([dist.P2POp(dist.irecv, torch.ones(1), 1)])  # here
    dist.all_reduce(torch.ones(1))  # here
    if rank == 1:
        dist.batch_isend_irecv([dist.P2POp(dist.isend, torch.ones(1), 0)])


@fails(Deadlock, "rank 0 waits in all_reduce #1", "behind irecv", fake_cuda=True)
def receive_across_a_collective_with_a_device_id() -> None:
    rank, _ = join_nccl(binds_device=True)
    dist.barrier()
    if rank == 0:
        dist.irecv(torch.ones(1), 1)  # here
    dist.all_reduce(torch.ones(1))  # here
    if rank == 1:
        dist.send(torch.ones(1), 0)


@fails(Deadlock, "on group '1' of ranks 0-2", "several groups", fake_cuda=True)
def synchronizes_between_groups_in_other_order() -> None:
    rank, _ = join_nccl(binds_device=True)
    for group in [dist.new_group(), None][:: 1 if rank else -1]:
        dist.all_reduce(torch.ones(1), group=group, async_op=True)  # here
        torch.cuda.synchronize()  # here


@fails(RankFailed, "Duplicate GPU detected : rank 1 and rank 0", fake_cuda=True)
def all_on_one_gpu() -> None:
    join("nccl-legacy")
    dist.all_reduce(torch.ones(1).cuda())  # here


@fails(RankFailed, "cuda:3 but backend constrained to cuda:", fake_cuda=True, gpus_per_node=4)
def newer_nccl_takes_the_gpu_of_the_local_rank() -> None:
    join("nccl2")
    dist.all_reduce(torch.ones(1).cuda(3))  # here


@fails(Deadlock, "guesses its GPU", fake_cuda=True, gpus_per_node=4)
def barrier_guesses_another_gpu() -> None:
    rank, _ = join("nccl-legacy")
    torch.cuda.set_device([0, 1, 3][rank])
    dist.barrier()
    dist.all_reduce(torch.ones(1).cuda())  # here


@fails(Deadlock, "ranks 0-1 wait in new_group", "call new_group for every", fake_cuda=True)
def group_made_by_its_members_alone_with_a_device_id() -> None:
    if join_nccl(binds_device=True)[0] < 2:
        dist.new_group([0, 1])  # here


@fails(Deadlock, "keep polling", "false until its wait()")
def polls_a_receive_on_gloo() -> None:
    rank, _ = join()
    if rank == 0:
        work = dist.irecv(torch.ones(1), 1)
        while not work.is_completed():  # here
            pass
    if rank == 1:
        dist.send(torch.ones(1), 0)


@fails(Deadlock, "same type of device", fake_cuda=True)
def one_rank_on_the_cpu() -> None:
    rank, _ = join("cpu:gloo,cuda:nccl")
    dist.all_reduce(torch.ones(1, device=rank or "cpu"))  # here


@fails(Mismatch, "torch.channels_last", "scrambled")
def other_memory_format() -> None:
    form = torch.channels_last if join()[0] else torch.contiguous_format
    dist.all_reduce(torch.ones(2, 3, 4, 4).contiguous(memory_format=form))  # here


@fails(Mismatch, "strides=[1, 2]", "scrambled")
def transposed_message_on_nccl() -> None:
    rank, _ = join_nccl()
    if rank == 0:
        dist.send(torch.ones(3, 2).t(), 1)  # here
    if rank == 1:
        dist.recv(torch.ones(2, 3), 0)  # here


@fails(Deadlock, "on group '1' of ranks 0-2", "on the default group", "several groups")
def groups_in_other_order() -> None:
    rank, _ = join()
    groups = [dist.new_group(), None]
    for group in groups[:: 1 if rank else -1]:
        dist.barrier(group)  # here


@fails(Mismatch, "Every rank must call new_group for every group")
def group_made_by_its_members_alone() -> None:
    if join()[0] < 2:
        dist.new_group([0, 1])
    dist.new_group([0, 1, 2])  # here


@fails(Deadlock, "ranks 1-2 wait in init_process_group")
def one_does_not_join() -> None:
    if os.environ["RANK"] != "0":
        dist.init_process_group()  # here


@fails(Deadlock, "Store.wait ('/never')")
def key_that_nobody_sets() -> None:
    dist.PrefixStore("", dist.TCPStore("localhost", 1)).get("never")  # here


@fails(Deadlock, "keep polling", "rank 0 waits in barrier")
def polls_in_vain() -> None:
    if join()[0] == 0:
        work = dist.barrier(async_op=True)  # here
        while not work.is_completed():  # here
            pass


@fails(Deadlock, "rank 0 waits in barrier")
def thread_waits_in_vain() -> None:
    if join()[0] == 0:
        threading.Thread(target=lambda: dist.barrier()).start()  # here


@fails(RankFailed, "AssertionError", "had not waited for all_reduce")
def reads_before_wait() -> None:
    join()
    total = torch.ones(1)
    dist.all_reduce(total, async_op=True)  # here
    spend(100)
    assert total.item() == 3


@fails(RankFailed, "rank 1 exited with status 0", "Its last call was barrier")
def exits_abruptly() -> None:
    rank, _ = join()
    dist.barrier()  # here
    if rank == 1:
        os._exit(0)


@fails(RankFailed, "rank 0 called sys.exit('no data')")
def exits_with_a_message() -> None:
    raise SystemExit("no data")  # here


@fails(RankFailed, "rank 0 was killed by SIGKILL")
def is_killed() -> None:
    spend(0 if os.environ["RANK"] == "0" else 1)  # here
    os.kill(os.getpid(), signal.SIGKILL)


@fails(RankFailed, "rank 0 was killed by SIGSEGV")
def crashes_in_native_code() -> None:
    ctypes.string_at(0)  # here


@fails(TimeLimit, "rank 0 has run for 3 s of real time", wall_limit=3)
def loops_for_ever() -> None:
    sum(range(10**18))  # here


@fails(TimeLimit, "only slept", "ranks 0-2 wait in time.sleep", wall_limit=4)
def waits_for_a_file_for_ever() -> None:
    while not os.path.exists(os.environ["TRAINYARD_DIR"] + "/ready"):
        time.sleep(0.1)  # here


@fails(TimeLimit, "time limit of 10 s", "ranks 0-2 wait in spend", time_limit=10)
def takes_too_long() -> None:
    spend(11)  # here


@fails(RankFailed, "rank=0 and world_size=1, and this is rank 0 of 3")
def joins_another_world() -> None:
    dist.init_process_group("gloo", rank=0, world_size=1)  # here


@fails(RankFailed, "does not support all_reduce of a tensor on the device meta")
def meta_tensor() -> None:
    join()
    dist.all_reduce(torch.ones(1, device="meta"))  # here


@fails(RankFailed, "does not support torch.distributed.rpc")
def rpc() -> None:
    dist.rpc.init_rpc("worker")  # here


@fails(RankFailed, "Cannot use ReduceOp.BAND with torch.float32")
def bits_of_floats() -> None:
    join()
    dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND)  # here


@fails(RankFailed, "was freed before its call had ended")
def frees_before_wait() -> None:
    join()
    work = dist.all_reduce(tensor := torch.ones(1000), async_op=True)
    tensor.untyped_storage().resize_(0)
    work.wait()  # here


@fails(RankFailed, "the lock that the rank returned cannot be pickled")
def returns_a_lock() -> object:
    return threading.Lock()


@pytest.mark.parametrize(("program", "kind", "phrases", "settings"), CASES)
def test_failure(program: Program, kind: type[Error], phrases: list[str], settings: Any) -> None:
    with pytest.raises(kind) as failure:
        Cluster(3, **{"fake_cuda": False} | settings).run(program)
    message = " ".join(str(failure.value).split())
    lines, first = inspect.getsourcelines(program)
    for number, line in enumerate(lines, first):
        if line.endswith("# here\n"):
            assert f'test_diagnoses.py", line {number},' in message or f".py:{number} " in message
    for phrase in phrases:
        assert phrase in message


def test_a_failed_rank_carries_its_traceback() -> None:
    def bad_batch() -> None:
        rank, _ = join()
        if rank == 1:
            raise ValueError("bad batch")
        dist.barrier()

    with pytest.raises(RankFailed) as failure:
        Cluster(2).run(bad_batch)
    assert failure.value.rank == 1
    assert failure.value.traceback.endswith("ValueError: bad batch\n")
    assert "trainyard_torch" not in failure.value.traceback


def test_a_diagnosis_of_many_ranks_fits_a_screen() -> None:
    with pytest.raises(Deadlock, match="and 5 more") as failure:
        Cluster(12).run(all_send_first)
    assert len(str(failure.value).splitlines()) < 24


def stops_early(rank: int) -> None:
    model = DistributedDataParallel(network(1))
    for epoch in range(3):
        fit(model, batches=3)
        if (rank, epoch) == (1, 1):
            break


def has_less_data(rank: int) -> None:
    fit(DistributedDataParallel(network(1)), batches=3 - rank)


def has_less_data_and_counts_its_batches(rank: int) -> None:
    model = DistributedDataParallel(network(1))
    optimizer, loader = sgd(model), torch.utils.data.DataLoader(own(3 - rank, WIDTH))
    for batch in itertools.islice(loader, len(loader)):
        model(batch).sum().backward()
        optimizer.step()


def stops_after_a_shorter_epoch(rank: int) -> None:
    model = DistributedDataParallel(network(1))
    for batches in (3, 2, 2)[: 2 + rank]:
        fit(model, batches)


def stops_between_passes(rank: int) -> None:
    model = DistributedDataParallel(network(1))
    for _ in range(1 + rank):
        dist.broadcast(torch.ones(1), 1)
        fit(model, batches=2)


def logs_alone(rank: int) -> None:
    model = DistributedDataParallel(network(1))
    for _ in range(2):
        fit(model, batches=2)
        if rank == 0:
            dist.all_reduce(torch.ones(1))


def evaluates_alone(rank: int) -> None:
    model = DistributedDataParallel(torch.nn.BatchNorm1d(WIDTH))
    fit(model, batches=2)
    if rank == 0:
        with torch.no_grad():
            model(torch.ones(2, WIDTH))


def saves_alone(rank: int) -> None:
    model = fully_shard(network(1))
    if rank == 0:
        get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    dist.all_gather_object([None, None], rank)


def skips_a_layer_of_another_size(rank: int) -> None:
    model = network(1)[0]
    for module in (model[0], model[2], model):
        fully_shard(module)
    model(torch.ones(WIDTH))
    model[2 * rank](torch.ones((1 + rank) * WIDTH))


def fit(model: Any, batches: int) -> None:
    optimizer = sgd(model)
    for batch in torch.utils.data.DataLoader(own(2 * batches, WIDTH), 2):
        model(batch).sum().backward()
        optimizer.step()


@pytest.mark.parametrize("ends_with_a_barrier", [False, True])
@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (stops_early, ["agree on an early stop"]),
        (stops_after_a_shorter_epoch, ["agree on an early stop"]),
        (stops_between_passes, ["agree on an early stop"]),
        (logs_alone, ["Only rank 0 got to a collective in a branch of `if rank == 0:`"]),
        (has_less_data_and_counts_its_batches, ["run out after 2 batches"]),
        (has_less_data, ["run out after 2 batches", "DistributedSampler"]),
        (evaluates_alone, ["Only rank 0 got to this evaluation", "model.module"]),
        (saves_alone, ["Only rank 0 got to a call that gathers, saves or loads"]),
        (skips_a_layer_of_another_size, ["FSDP's for 0", "FSDP's for 2", "same FSDP modules"]),
    ],
)
def test_the_advice_fits_the_case(
    program: Any, expected: list[str], ends_with_a_barrier: bool
) -> None:
    def each() -> None:
        program(join()[0])
        if ends_with_a_barrier:
            dist.barrier()

    with pytest.raises((Deadlock, Mismatch)) as failure:
        Cluster(2, fake_cuda=False).run(each)
    message = str(failure.value)
    assert all(phrase in message for phrase in expected), message
    assert "dtype" not in message and ("Sampler" in message) == ("less_data" in program.__name__)


def test_ranks_at_one_line_are_told_apart_by_their_steps_and_the_librarys_frames(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/fitting.py").write_text(
        "import torch, torch.distributed as dist\n"
        "def log(): dist.all_reduce(torch.ones(1))\n"
        "def leave(): dist.barrier()\n"
        "def loop(rank): log() if rank else leave()\n"
        "def fit(optimizer, rank):\n"
        "    for _ in range(2 + rank): optimizer.step()\n"
        "    loop(rank)\n"
    )
    monkeypatch.syspath_prepend(tmp_path / "site-packages")

    def program() -> None:
        importlib.import_module("fitting").fit(sgd(network(1)), join()[0])

    with pytest.raises(Mismatch) as failure:
        Cluster(2).run(program)
    pattern = (
        r"barrier .*, after 2 steps in fitting.py:3 in leave: .* at .* in program: .*"
        r"all_reduce .*, after 3 steps in fitting.py:2 in log: .* at .* in program"
    )
    assert re.search(pattern, " ".join(str(failure.value).split()))
    assert "in fit:" not in str(failure.value)


def holds_a_lock() -> None:
    threading.Event().wait()


def polls_without_a_pause() -> None:
    while not os.path.exists("never"):
        pass


def computes() -> None:
    matrix = torch.eye(300)
    while True:
        matrix = matrix @ matrix


@pytest.mark.parametrize(
    ("program", "phrase"),
    [
        (holds_a_lock, "is not computing"),
        (polls_without_a_pause, "needs a time.sleep"),
        (computes, "Use a smaller model"),
    ],
)
def test_the_advice_on_the_wall_limit_fits_the_case(program: Program, phrase: str) -> None:
    with pytest.raises(TimeLimit, match=f"(?s)in {program.__name__}.*{phrase}"):
        Cluster(1, wall_limit=2).run(program)
