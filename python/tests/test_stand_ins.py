"""What stands in for kernels that need a real GPU gives what a naive formula gives."""

import copy
import functools
import importlib
import importlib.metadata
import importlib.util
import itertools
import math
import subprocess
import sys
import types
from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.distributed as dist
from programs.common import join_nccl
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.nn.attention import flex_attention as flex
from torch.testing import assert_close

from trainyard_torch import Cluster


def on_a_gpu(test: Callable[[], None]) -> Callable[[], None]:
    def run() -> None:
        Cluster(1, fake_cuda=True).run(test)

    return run


def naive(q: Tensor, k: Tensor, v: Tensor, change: Callable[..., Tensor]) -> Tensor:
    """One query at a time. `change` takes its scores, its batch, its head and its position."""
    output = torch.zeros(*q.shape[:3], v.shape[3], dtype=q.dtype)
    for b, h, i in itertools.product(*map(range, q.shape[:3])):
        shared = h * k.shape[1] // q.shape[1]
        scores = change(k[b, shared] @ q[b, h, i] / math.sqrt(q.shape[3]), b, h, i)
        if scores.max() > -math.inf:
            output[b, h, i] = scores.softmax(0) @ v[b, shared]
    return output


def compare(ours: Callable[..., Tensor], reference: Callable[..., Tensor], *inputs: Tensor) -> None:
    """Compares the outputs, and the gradients of all inputs."""
    results = []
    for run, device, dtype in ((ours, "cuda", None), (reference, "cpu", torch.float64)):
        leaves = [each.to(device, dtype, copy=True).requires_grad_() for each in inputs]
        output = run(*leaves)
        weights = torch.linspace(-1, 1, output.numel(), device=device).view(output.shape)
        results.append([output, *torch.autograd.grad((output * weights).sum(), leaves)])
    tolerance = 1e-4 if inputs[0].dtype == torch.float32 else 5e-3
    for found, expected in zip(*results, strict=True):
        assert_close(found.cpu().double(), expected, rtol=tolerance, atol=tolerance)


@on_a_gpu
def test_flex_attention() -> None:
    # It is longer than the queries that are taken at a time, and its first token sees nothing.
    length = 260
    documents = torch.arange(length) // 150
    on_gpu = documents.cuda()
    mask = flex.create_block_mask(
        lambda b, h, i, j: (j < i) & (on_gpu[i] == on_gpu[j]), None, None, length, length
    )

    def ours(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor) -> Tensor:
        def tilted(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return score + slopes[h] * (j - i) / 100

        return torch.compile(flex.flex_attention)(q, k, v, tilted, mask, enable_gqa=True)

    def reference(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor) -> Tensor:
        def change(scores: Tensor, b: int, h: int, i: int) -> Tensor:
            j = torch.arange(length)
            hidden = (j >= i) | (documents != documents[i])
            return (scores + slopes[h] * (j - i) / 100).masked_fill(hidden, -math.inf)

        return naive(q, k, v, change)

    q, k, v = (torch.randn(1, heads, length, 16) for heads in (2, 1, 1))
    compare(ours, reference, q, k, v, torch.rand(2))

    # Only the blocks that a mask lists count, and no scores are kept for the backward pass.
    q = torch.randn(1, 1, 256, 16, device="cuda", requires_grad=True)
    counts, indices = torch.tensor([[[1, 1]]]).int(), torch.tensor([[[[0, 1], [1, 0]]]]).int()
    diagonal = flex.BlockMask.from_kv_blocks(counts.cuda(), indices.cuda())
    before = torch.cuda.memory_allocated()
    output, extra = flex.flex_attention(q, q, q, None, diagonal, return_aux=flex.AuxRequest(True))
    assert torch.cuda.memory_allocated() - before < 256 * 256
    blocks = q.detach().view(2, 128, 16)
    scores = blocks @ blocks.mT / 4
    assert_close(output.view(2, 128, 16), scores.softmax(-1) @ blocks)
    assert_close(extra.lse.view(2, 128), scores.logsumexp(-1))
    with torch.autocast("cuda", torch.bfloat16):
        assert flex.flex_attention(q, q, q).dtype == torch.bfloat16


def flash_reference(
    q: Tensor, k: Tensor, v: Tensor, left: float = math.inf, right: float = math.inf, **more: Any
) -> Tensor:
    def change(scores: Tensor, b: int, h: int, i: int) -> Tensor:
        ahead = torch.arange(k.shape[1]) - (i + k.shape[1] - q.shape[1])
        if more:
            scores = more["cap"] * (scores / more["cap"]).tanh() - more["slopes"][h] * ahead.abs()
        return scores.masked_fill((ahead < -left) | (ahead > right), -math.inf)

    return naive(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), change).transpose(1, 2)


@on_a_gpu
def test_flash_attn() -> None:
    flash = importlib.import_module("flash_attn")
    padding = importlib.import_module("flash_attn.bert_padding")
    assert importlib.metadata.version("flash-attn") == flash.__version__
    q, k, v = (torch.randn(2, *shape, 8).half() for shape in ((5, 4), (7, 2), (7, 2)))
    slopes = torch.rand(4)
    compare(flash.flash_attn_func, flash_reference, q, k, v)
    compare(
        lambda q, k, v: flash.flash_attn_kvpacked_func(q, torch.stack([k, v], 2), causal=True),
        lambda q, k, v: flash_reference(q, k, v, right=0),
        *(q, k, v),
    )
    compare(
        lambda *qkv: flash.flash_attn_func(*qkv, 0, None, False, (2, 1), 1.5, slopes.cuda()),
        lambda q, k, v: flash_reference(q, k, v, 2, 1, cap=1.5, slopes=slopes),
        *(q, k, v),
    )

    def unpadded(qkv: Tensor) -> Tensor:
        kept = torch.tensor([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]], device="cuda")
        rows, indices, bounds, longest, _ = padding.unpad_input(qkv, kept)
        output = flash.flash_attn_varlen_qkvpacked_func(rows, bounds, longest, causal=True)
        return padding.pad_input(output, indices, 2, 5)

    def padded(qkv: Tensor) -> Tensor:
        q, k, v = qkv.unbind(2)
        output = flash_reference(q, k, v, right=0).clone()
        output[0, 3:] = 0
        return output

    compare(unpadded, padded, torch.randn(2, 5, 3, 2, 8).half())

    varlen = importlib.import_module("torch.nn.attention.varlen")
    nn.attention.activate_flash_attention_impl(nn.attention.list_flash_attention_impls()[0])
    bounds = [torch.tensor([0, n, 2 * n], dtype=torch.int32, device="cuda") for n in (5, 7)]
    compare(
        lambda *qkv: varlen.varlen_attn(*(each.flatten(0, 1) for each in qkv), *bounds, 5, 7),
        lambda *qkv: flash_reference(*qkv).flatten(0, 1),
        *(q[:, :, :2], k, v),
    )

    # With the identity for values, the output is the weights, which backward must drop alike.
    identity = torch.eye(8, device="cuda").half().view(1, 8, 1, 8).requires_grad_()
    zeros = torch.zeros_like(identity)
    weights = flash.flash_attn_func(zeros, zeros, identity, 0.5)
    weights.sum().backward()
    assert set(weights.flatten().tolist()) == {0, 0.25}
    assert_close(identity.grad[0, :, 0, 0], weights.sum(1).flatten())

    with pytest.raises(RuntimeError, match="only support fp16 and bf16"):
        flash.flash_attn_func(*[q.float().cuda()] * 3)
    with pytest.raises(RuntimeError, match="must be on CUDA"):
        flash.flash_attn_func(q, k, v)
    assert not importlib.util.find_spec("flash_attn.ops")
    with pytest.raises(ImportError, match="trainyard's stand-in"):
        importlib.import_module("flash_attn.ops")


@on_a_gpu
def test_flash_attn_refuses_bounds_that_do_not_fit_their_sequences() -> None:
    flash = importlib.import_module("flash_attn")
    varlen = importlib.import_module("torch.nn.attention.varlen")
    rows = torch.randn(8, 1, 8, device="cuda").half()

    def bounds(*values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device="cuda")

    good = bounds(0, 3, 8)
    for attend in (flash.flash_attn_varlen_func, varlen.varlen_attn):
        attend_to_rows = functools.partial(attend, rows, rows, rows)
        assert_close(attend_to_rows(good, good, 5, 5), attend_to_rows(good, good, 99, 99))
        for arguments, message in [
            ((good, good, 4, 5), "max_seqlen_q is 4, but cu_seqlens_q has a longer"),
            ((good, good, 5, 4), "max_seqlen_k is 4, but cu_seqlens_k has a longer"),
            ((bounds(0, 5, 3), good, 5, 5), "cu_seqlens_q must not decrease"),
            ((bounds(-1, 3, 8), good, 5, 5), "within the 8 rows of q"),
            ((good, bounds(0, 4, 9), 5, 5), "within the 8 rows of k"),
            ((good, bounds(0, 8), 5, 8), "cu_seqlens_k must have shape"),
            ((bounds(0, 1, 3, 4, 8)[::2], good, 5, 5), "be contiguous"),
        ]:
            with pytest.raises(RuntimeError, match=message):
                attend_to_rows(*arguments)

    # Rows outside the bounds belong to no sequence, and may be more than the longest has.
    inner = bounds(1, 3, 3)
    output = flash.flash_attn_varlen_func(rows, rows, rows, inner, inner, 2, 2)
    assert_close(output[1:3], flash.flash_attn_func(*[rows[None, 1:3]] * 3)[0])

    # A graph keeps the maximum of its capture, while the bounds change.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        flash.flash_attn_varlen_func(rows, rows, rows, good, good, 5, 5)
    graph.replay()
    good[1] = 2
    with pytest.raises(RuntimeError, match="max_seqlen_q is 5"):
        graph.replay()


@on_a_gpu
def test_triton_can_be_imported_and_says_that_it_cannot_launch() -> None:
    kernels = importlib.import_module("programs.triton_kernels")
    with pytest.raises(NotImplementedError, match="trainyard.*Triton's kernels, such as double"):
        kernels.launch(torch.ones(5, device="cuda"))
    # PyTorch's compiler would take the stand-in apart.
    inside = importlib.import_module("torch._inductor.runtime.triton_compat")
    assert "trainyard" not in getattr(inside.triton, "__file__", "")
    assert importlib.import_module("triton") is kernels.triton


def test_a_new_interpreter_under_a_rank_can_import_the_stand_ins() -> None:
    """A spawned worker of a `DataLoader` imports all that its script does."""
    code = """import triton.language, flash_attn, torch
import torch._inductor.runtime.triton_compat as inside
print(triton.cdiv(7, 2), flash_attn.__version__, "trainyard" in str(inside.triton))
"""
    run = Cluster(1).run(subprocess.check_output, [sys.executable, "-c", code])
    assert run.outputs == [b"4 2.8.3 False\n"]


@on_a_gpu
def test_an_extension_for_cuda_is_refused_by_name() -> None:
    from torch.utils.cpp_extension import CUDAExtension

    with pytest.raises(NotImplementedError, match="trainyard.*extensions for CUDA"):
        CUDAExtension("empty", [])


@on_a_gpu
def test_a_tensor_may_have_a_shape_and_no_memory() -> None:
    tensor = torch.empty(0, device="cuda")
    tensor.set_(torch._C._construct_storage_from_data_pointer(0, tensor.device, 24), 0, (2, 3))
    assert (tensor.t().shape, tensor.is_cuda, torch.cuda.memory_allocated()) == ((3, 2), True, 0)
    with pytest.raises(NotImplementedError, match="trainyard"):
        torch._C._construct_storage_from_data_pointer(4096, tensor.device, 24)


def train(model: nn.Module, batches: Tensor, is_graphed: bool) -> list[float]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    batch = batches[0].clone()

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        dist.all_reduce(total := loss.detach().clone(), async_op=True).wait()
        return total

    loss = step()
    graph = torch.cuda.CUDAGraph()
    if is_graphed:
        with torch.cuda.graph(graph):
            loss = step()
    losses = []
    for each in batches:
        batch.copy_(each)
        if is_graphed:
            graph.replay()
        else:
            loss = step()
        losses.append(loss.item())
    return losses


def test_a_graph_of_a_sharded_step_gives_the_bits_of_the_step() -> None:
    def program() -> None:
        rank, _ = join_nccl()
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))
        batches = torch.randn(3, 5, 4) + rank
        results = []
        for is_graphed in (False, True):
            own = copy.deepcopy(model)
            fully_shard(own[0])
            results.append((train(fully_shard(own), batches, is_graphed), own[1].running_mean))
        assert_close(*results, rtol=0, atol=0)
        assert len(set(results[0][0])) == 3

    Cluster(2, fake_cuda=True).run(program)


@on_a_gpu
def test_a_graph_repeats_kernels_and_not_python() -> None:
    count = torch.zeros(1, device="cuda")
    step = 1
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        assert torch.cuda.is_current_stream_capturing()
        count += step
        drawn = torch.rand(4, device="cuda")
        for waiting in (count.item, count.cpu, count.nonzero, torch.cuda.synchronize):
            with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
                waiting()
    assert count.item() == 0
    step = 10
    draws = set()
    for _ in range(3):
        graph.replay()
        draws.add(tuple(drawn.tolist()))
    assert (count.item(), len(draws)) == (3, 3)

    layer = nn.Linear(3, 2).cuda()
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(layer), (torch.ones(4, 3).cuda(),))
    inputs = torch.randn(4, 3).cuda()
    for module in (layer, graphed):
        module(inputs).square().sum().backward()
    assert_close(graphed.weight.grad, layer.weight.grad, rtol=0, atol=0)


def test_a_flash_attn_that_the_caller_has_imported_is_replaced(monkeypatch: Any) -> None:
    package = types.ModuleType("flash_attn")
    vars(package).update(flash_attn_func=print, __path__=[])
    for name in ("flash_attn", "flash_attn.flash_attn_interface"):
        monkeypatch.setitem(sys.modules, name, package)

    def program() -> Tensor:
        q = torch.ones(1, 1, 1, 8, device="cuda").half()
        return sys.modules["flash_attn"].flash_attn_func(q, q, q)

    assert Cluster(1, fake_cuda=True).run(program).outputs[0].sum() == 8


def test_transformers_finds_flash_attn() -> None:
    if not importlib.util.find_spec("transformers"):
        pytest.skip("needs transformers")

    def program() -> None:
        from transformers import AutoModelForCausalLM, LlamaConfig

        sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 32}
        tokens = torch.arange(12, device="cuda").view(2, 6)
        kept = tokens < 10
        logits = []
        for kind in ("eager", "flash_attention_2"):
            torch.manual_seed(0)
            config = LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
            model = AutoModelForCausalLM.from_config(
                config, attn_implementation=kind, dtype=torch.float16
            )
            logits.append(model.cuda()(tokens, attention_mask=kept).logits[kept])
        assert_close(*logits, rtol=0, atol=1e-3)

    # transformers remembers what it has found, and this process may have imported it.
    Cluster(1, fake_cuda=True, fresh_interpreters=True, wall_limit=300).run(program)
