"""A dry run has the calls, the memory and the times of a run with values, at any size."""

import importlib
import os
import re
import resource
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from programs import full_size, training
from programs.common import join_nccl, on_gpu, programs_of
from torch import nn
from torch.distributed import pipelining
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainyard_torch import CheckFailed, Cluster, InvalidInput, RankFailed

LARGE = 1 << 28


def alone(program: Callable[[], Any]) -> Any:
    return Cluster(1, dry_run=True).run(program)


def unknown(*shape: int) -> torch.Tensor:
    return torch.randn(LARGE, device="cuda")[: torch.Size(shape).numel()].view(shape).clone()


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_it_measures_what_a_run_with_values_measures(layout: str) -> None:
    dry, real = (
        Cluster(2, gpu="a100", dry_run=is_dry).run(full_size.job, layout, 256)
        for is_dry in (True, False)
    )
    assert (dry.steps, dry.collectives) == (real.steps, real.collectives)
    assert dry.step_seconds == pytest.approx(real.step_seconds, rel=0.01)
    assert dry.peak_allocated_bytes == pytest.approx(real.peak_allocated_bytes, rel=1e-3)
    assert dry.peak_reserved_bytes == real.peak_reserved_bytes
    assert not dry.unknown_reads and not dry.ops_without_rule


class LiveBytes(TorchDispatchMode):
    """Counts the storages that the CPU's operators make, while they live."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes = weakref.WeakKeyDictionary[Any, int]()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **kwargs or {})
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor):
                self.sizes[each.untyped_storage()] = each.untyped_storage().nbytes()
        return result


def test_its_live_bytes_are_those_of_a_real_run_on_the_cpu() -> None:
    def stages(device: str, count: Callable[[], int]) -> list[int]:
        model = full_size.transformer(256, 2).to(device)
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        found = [count()]
        loss = full_size.loss_of(model, 128)
        for stage in (lambda: None, loss.backward, optimizer.step, optimizer.zero_grad):
            stage()
            found.append(count())
        return found

    def on_cpu() -> list[int]:
        with LiveBytes() as live:
            return stages("cpu", lambda: sum(live.sizes.values()))

    def on_gpu() -> list[int]:
        return stages("cuda", lambda: torch.cuda.memory_stats()["requested_bytes.all.current"])

    expected = Cluster(1, fake_cuda=False).run(on_cpu).outputs[0]
    # In its forward pass, each of the GPU's attention kernels keeps 16 bytes for its generator.
    expected[1] += 2 * 16
    assert alone(on_gpu).outputs[0] == expected


@pytest.mark.parametrize(
    "program", [p for p in programs_of(training) if p is not training.ddp_with_sparse_gradients]
)
def test_it_makes_the_calls_of_a_run_with_values(program: Callable[[], object]) -> None:
    dry, real = (Cluster(2, dry_run=is_dry).run(on_gpu, program) for is_dry in (True, False))
    assert (dry.steps, dry.collectives, dry.messages) == (
        real.steps,
        real.collectives,
        real.messages,
    )
    # These models are so small that all their values are kept.
    if not dry.unknown_reads:
        torch.testing.assert_close(dry.outputs, real.outputs)


def test_a_model_of_billions_that_is_built_on_the_cpu_takes_no_memory_here() -> None:
    def program() -> int:
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        model = full_size.transformer(8192, 4).to(torch.bfloat16)
        for parameter in model.parameters():
            parameter.data.normal_().mul_(0.02)
        model.cuda().cpu()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before

    run = alone(program)
    assert run.peak_allocated_bytes > 5 << 30 and run.outputs[0] < 200 << 10


def test_cheap_values_stay_real() -> None:
    def program() -> list[Any]:
        rank, size = join_nccl()
        tokens = torch.arange(1_000_000) % 7
        count = (tokens == rank).sum()
        dist.all_reduce(count)
        objects: list[Any] = [None] * size
        dist.all_gather_object(objects, {"rank": rank})
        reused = unknown(4)
        return [count.item(), objects, reused.zero_().add_(2).tolist()]

    run = Cluster(2, dry_run=True).run(program)
    assert run.outputs == [[142858 + 142857, [{"rank": 0}, {"rank": 1}], [2.0] * 4]] * 2
    assert not run.unknown_reads


def test_an_unknown_value_reads_as_one_zero_or_false_and_its_line_is_listed() -> None:
    def program() -> list[Any]:
        loss = 3 * unknown(8).mean()
        found: list[Any] = [loss.item()]
        found.append(unknown(8).long().sum().cpu().tolist())
        found.append(bool(loss > 0))
        found.append(len(unknown(8)[unknown(8) > 0]))
        return [*found, bool(torch.isfinite(loss)), bool(unknown(LARGE).isfinite().all())]

    run = alone(program)
    assert run.outputs[0] == [1.0, 0, False, 0, True, True]
    assert list(run.unknown_reads.values()) == ["1.0", "0", "false", "false", "true"]
    assert "loss.item()" in next(iter(run.unknown_reads))


def test_one_ranks_unknown_value_makes_a_result_unknown_on_all() -> None:
    def program() -> list[float]:
        rank, _ = join_nccl()
        values = [unknown(1) if rank else torch.full((1,), 5.0) for _ in range(4)]
        dist.all_reduce(values[0])
        dist.broadcast(values[1], 0)
        dist.broadcast(values[2], 1)
        dist.send(values[3], 0) if rank else dist.recv(values[3], 1)
        return [value.item() for value in values]

    assert Cluster(2, dry_run=True).run(program).outputs == [[1.0, 5.0, 1.0, 1.0]] * 2


def test_a_batch_norms_statistics_are_unknown_after_an_unknown_batch() -> None:
    def program() -> list[float]:
        norm = nn.BatchNorm1d(2).cuda()
        norm(unknown(8, 2))
        return [*norm.running_mean.tolist(), norm.num_batches_tracked.item()]

    assert alone(program).outputs == [[1.0, 1.0, 1]]


def test_a_failure_names_the_values_that_were_made_up() -> None:
    def program() -> None:
        assert unknown(1).item() > 5

    with pytest.raises(RankFailed, match=r"(?s)made-up values.*1.0 at .*unknown\(1\).item"):
        alone(program)


def test_a_router_balances_its_experts() -> None:
    def program() -> list[int]:
        rank, size = join_nccl()
        experts = unknown(4096, 4).topk(2).indices.flatten()
        sent = experts.bincount(minlength=size)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent)
        tokens = unknown(8192, 1024)[experts.argsort()]
        arrived = tokens.new_empty(int(received.sum()), 1024)
        dist.all_to_all_single(arrived, tokens, received.tolist(), sent.tolist())
        return received.tolist()

    assert Cluster(4, dry_run=True).run(program).outputs == [[2048] * 4] * 4


def test_what_a_program_steers_by_is_made_up_so_that_it_goes_on() -> None:
    def program() -> list[Any]:
        scores = unknown(6, 3)
        drawn = torch.distributions.Categorical(logits=scores).sample()
        picks = scores.argmax(1), scores.max(1, keepdim=True).indices[:, 0], drawn
        return [*(each.tolist() for each in picks), scores.argsort(0)[:, 1].tolist()]

    assert alone(program).outputs[0] == [*[[0, 1, 2, 0, 1, 2]] * 3, list(range(6))]


def test_a_buffer_on_the_cpu_takes_known_integers_after_unknown_ones() -> None:
    def program() -> int:
        staging = unknown(1 << 20).long().cpu()
        return int(staging.copy_(numbers(1 << 20)).cuda()[5])

    assert alone(program).outputs == [5]


def test_a_scaler_finds_no_overflow() -> None:
    def program() -> float:
        model = nn.Linear(1024, 1024).cuda()
        optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler()
        for _ in range(3):
            scaler.scale(model(unknown(1024)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale()

    run = alone(program)
    assert (run.steps, run.outputs) == (3, [65536])


def numbers(count: int) -> torch.Tensor:
    return torch.arange(count, device="cuda")


MISTAKES: dict[str, Callable[[], object]] = {
    "same device": lambda: unknown(LARGE) + torch.ones(2)[:1],
    "4096.*1024": lambda: unknown(4096, 4096) @ unknown(1024, 4096),
    "50000 is not from 0 to 49999": lambda: nn.Embedding(50000, 512).cuda()(
        torch.tensor([1, 50000]).cuda()
    ),
    "mat1 and mat2 and self must have the same dtype": lambda: nn.Linear(1024, 1024).cuda()(
        unknown(8, 1024).bfloat16()
    ),
    "self and source must have the same dtype": lambda: unknown(8, 8).index_add_(
        0, numbers(2), unknown(2, 8).half()
    ),
    "expected scalar type Long": lambda: cross_entropy(unknown(2, 8), numbers(2).int()),
    "without overflow": lambda: unknown(8).half().masked_fill(numbers(8) > 3, -1e9),
    "expanded size": lambda: unknown(8, 8).index_put_((numbers(4),), unknown(3, 8)),
    "expanded size of the tensor": lambda: torch.empty(1 << 20).copy_(unknown(1 << 21)),
    "index: 8 is not from -8 to 7": lambda: unknown(8, 4)[numbers(9)],
    "gather: 4 is not from 0 to 3": lambda: unknown(1, 4).gather(1, numbers(5)[None]),
    "3 is not from 0 to 2": lambda: cross_entropy(unknown(1, 3, 2, 2), numbers(4).view(1, 2, 2)),
    "storage has 0 bytes": lambda: (x := unknown(LARGE), x.untyped_storage().resize_(0), x + 1),
    "out of memory": lambda: unknown(LARGE)[:, None] * unknown(LARGE),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_that_needs_no_values_is_found(message: str) -> None:
    with pytest.raises(RankFailed, match=message):
        alone(MISTAKES[message])


def test_the_checks_that_need_no_values_stay_on() -> None:
    def reads_too_early() -> None:
        join_nccl()
        gradients = unknown(LARGE)
        work = dist.all_reduce(gradients, async_op=True)
        gradients[5:].norm()
        work.wait()

    def trains_on_the_same_data() -> None:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        model = nn.parallel.DistributedDataParallel(full_size.transformer(512, 1).cuda())
        optimizer = torch.optim.SGD(model.parameters())
        for tokens in torch.utils.data.DataLoader(torch.arange(1024).view(32, 32), 4):
            model(tokens.cuda()).sum().backward()
            optimizer.step()

    for program, check in ((reads_too_early, "in-flight"), (trains_on_the_same_data, "same-data")):
        with pytest.raises(CheckFailed, match=check):
            Cluster(2, dry_run=True).run(program)


def size_on_disk(folder: Path) -> int:
    return sum(file.stat().st_blocks * 512 for file in folder.rglob("*"))


def test_a_checkpoint_has_only_shapes_and_can_be_loaded(tmp_path: Path) -> None:
    def program() -> int:
        model, optimizer = full_size.train("fsdp", 4096, steps=1)
        dcp.save(model.state_dict(), checkpoint_id=tmp_path / "sharded")
        dcp.load(model.state_dict(), checkpoint_id=tmp_path / "sharded")
        file = tmp_path / f"{dist.get_rank()}.pt"
        torch.save([torch.arange(3).cuda(), unknown(LARGE), optimizer.state_dict()], file)
        for options in ({"mmap": True}, {"map_location": "cpu"}):
            counts, weights, state = torch.load(file, weights_only=False, **options)
            assert counts.tolist() == [0, 1, 2] and weights.shape == (LARGE,)
        optimizer.load_state_dict(state)
        dist.barrier()
        return size_on_disk(tmp_path)

    assert 0 < Cluster(2, dry_run=True).run(program).outputs[0] < 1 << 20
    assert not list(tmp_path.iterdir())


def test_safetensors_get_holes_for_unknown_values(tmp_path: Path) -> None:
    library = pytest.importorskip("safetensors.torch")

    def program() -> tuple[Any, ...]:
        file = tmp_path / "model.safetensors"
        library.save_file({"weight": unknown(LARGE), "count": torch.tensor([7]).cuda()}, file)
        loaded = library.load_file(file)
        return size_on_disk(tmp_path) < 1 << 20, loaded["weight"].shape, loaded["count"].item()

    assert alone(program).outputs == [(True, (LARGE,), 7)]


def test_no_made_up_weights_reach_real_files(tmp_path: Path) -> None:
    with pytest.raises(RankFailed, match="weights that have no values"):
        cluster = Cluster(1, dry_run=True, real_files=[tmp_path])
        cluster.run(lambda: torch.save(unknown(8), tmp_path / "weights.pt"))


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_steps_ends_a_job_well(layout: str, dry_run: bool) -> None:
    endless = Cluster(2, dry_run=dry_run, steps=2).run(full_size.job, layout, 32, steps=10**9)
    short = Cluster(2, dry_run=dry_run, steps=5).run(full_size.job, layout, 32, steps=2)
    assert (endless.steps, endless.collectives) == (short.steps, short.collectives)
    assert endless.steps == 2


@pytest.mark.parametrize("every, is_cut_short", [(1, False), (5, True)])
def test_steps_waits_for_a_second_optimizer_or_says_that_it_has_not(
    every: int, is_cut_short: bool
) -> None:
    def program() -> None:
        join_nccl()
        models = [nn.parallel.DistributedDataParallel(nn.Linear(2, 1)) for _ in range(2)]
        optimizers = [torch.optim.SGD(model.parameters()) for model in models]
        while True:
            for index in [0] * every + [1]:
                models[index](torch.ones(2)).backward()
                optimizers[index].step()

    run = Cluster(2, steps=1).run(program)
    assert ("An optimizer has made no step" in str(run._details.assumptions)) == is_cut_short


def test_steps_ends_a_pipeline_well() -> None:
    def program() -> None:
        rank, size = join_nccl()
        layer = nn.Linear(4, 4)
        stage = pipelining.PipelineStage(layer, rank, size, layer.weight.device)
        schedule = pipelining.Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
        optimizer = torch.optim.SGD(layer.parameters())
        batch = torch.ones(8, 4)
        while True:
            schedule.step(*[batch] * (rank == 0), target=batch if rank == size - 1 else None)
            optimizer.step()

    assert Cluster(3, steps=2).run(program).steps == 2


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"dry_run": True, "fake_cuda": False}, "dry_run needs fake_cuda"),
        ({"ranks_run": 2}, "ranks_run needs dry_run"),
        ({"dry_run": True, "ranks_run": 1}, "Raise ranks_run"),
        ({"steps": 0}, "steps is 0"),
        ({"peak": "fast"}, "peak is 'fast'"),
        ({"peak": 989}, "peak"),
        ({"memory_bandwidth": "2tb"}, "memory_bandwidth is '2tb'"),
        ({"matrix_share": 66}, "matrix_share"),
        ({"attention_share": float("nan")}, "attention_share is nan"),
    ],
)
def test_a_bad_setting_is_named(settings: Any, message: str) -> None:
    with pytest.raises(InvalidInput, match=re.escape(message)):
        Cluster(4, **settings)


def test_the_searches_that_compare_values_are_refused() -> None:
    cluster = Cluster(2, dry_run=True)
    for search in (cluster.check_determinism, cluster.crash_everywhere):
        with pytest.raises(InvalidInput, match="compares values"):
            search(print)
    assert cluster.explore(2, lambda: full_size.job("fsdp", 1024)).runs == 2


def test_fused_kernels_keep_no_scores_and_give_every_gradient() -> None:
    def program() -> None:
        flash_attn = importlib.import_module("flash_attn")
        bias = torch.zeros(8, device="cuda", requires_grad=True)
        norm = nn.RMSNorm(128, device="cuda", dtype=torch.bfloat16)
        heads = norm(torch.empty(1, 8, 65536, 128, device="cuda", dtype=torch.bfloat16))
        heads = flex_attention(heads, heads, heads, lambda score, _, head, *at: score + bias[head])
        rows = heads.transpose(1, 2)
        flash_attn.flash_attn_func(rows, rows, rows, causal=True).sum().backward()
        assert bias.grad is not None and norm.weight.grad is not None
        torch.optim.SGD(norm.parameters(), fused=True).step()

    run = alone(program)
    assert run.peak_allocated_bytes < 12 * 8 * 65536 * 128 * 2 and not run.ops_without_rule
    operations = (1 + 0.5) * 3.5 * 4 * 8 * 65536**2 * 128
    assert run.seconds_by_kind["attention"] == pytest.approx(operations / (0.18 * 989e12), rel=0.01)
