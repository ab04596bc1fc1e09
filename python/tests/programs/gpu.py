"""What one process may do with two GPUs. Each function asserts what CUDA would do."""

import copy
import gc
import io
import os
import pickle
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

# These are made before the rank's patches.
FIRST, SECOND = torch.device("cuda", 0), torch.device("cuda", 1)
MIXED = "Expected all tensors to be on the same device"


def _same(found: Any, expected: Any, tolerance: float = 0) -> None:
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_device=False)


def _all_raise(error: type[Exception], words: str, *calls: Callable[[], object]) -> None:
    for call in calls:
        with pytest.raises(error, match=words):
            call()
            pytest.fail(f"number {calls.index(call)} was not refused")


def _with_gradients(function: Callable[..., Tensor], device: Any, *inputs: Tensor) -> list[Tensor]:
    leaves = [each.detach().to(device).requires_grad_() for each in inputs]
    output = function(*leaves)
    return [output, *torch.autograd.grad(output.square().sum(), leaves)]


def every_name_of_a_gpu_means_that_gpu() -> None:
    one = torch.ones(1)
    torch.save(one, file := os.environ["TRAINYARD_DIR"] + "/file")
    names = [(0, FIRST), (1, SECOND), ("cuda", FIRST), ("cuda:1", SECOND), (SECOND, SECOND)]
    for name, expected in [*names, (torch.device(1), SECOND), (torch.device("cuda"), FIRST)]:
        made = [one.to(name), one.to(device=name), one.to(name, torch.half), one.cuda(name)]
        made += [torch.zeros(1, device=name), one.new_ones(1, device=name), one.cuda(1).to(name)]
        made += [torch.tensor([1], device=name), torch.as_tensor(one, device=name)]
        made += [torch.ones_like(one, device=name), one.new_tensor([2], device=name)]
        made += [torch.arange(3, device=name), torch.tril_indices(2, 2, device=name)]
        made += [nn.Linear(1, 1, device=name).weight, nn.Linear(1, 1).to(name).weight]
        made += [nn.Linear(1, 1, device="meta").to_empty(device=name).weight]
        made += [torch.load(file, map_location=torch.device(name))]
        with torch.device(name):
            made += [torch.ones(1), torch.tensor(1)]
        assert [tensor.device for tensor in made] == [expected] * len(made), name
        assert all(tensor.is_cuda and tensor.get_device() == expected.index for tensor in made)
    assert torch.device(1) == SECOND and isinstance(SECOND, torch.device)
    assert pickle.loads(pickle.dumps(torch.device(1))) == SECOND
    assert repr(one.to(1)) == "tensor([1.], device='cuda:1')"
    assert one.to("meta").is_meta and not one.is_cuda and one.cuda().cpu().device.type == "cpu"


def results_stay_on_the_gpu_of_their_operands() -> None:
    x = torch.ones(2, 2, device=SECOND, requires_grad=True)
    (x @ x).relu()[[0, 1]].sum().backward()
    made = [x.grad, x.new_zeros(1), x.new_tensor([1]), x.new(2, 3), x.new([1]), x.double()]
    made += [torch.randn_like(x), torch.ones(1).type_as(x), x.type("torch.cuda.LongTensor")]
    made += [copy.deepcopy(x), torch.where(x > 0, 1, 2), x.nonzero(), torch.vmap(torch.sum)(x)]
    assert [tensor.device for tensor in made] == [SECOND] * len(made)
    assert x.to(SECOND) is x and x.cuda(1) is x and x.cuda().device == FIRST


def each_thread_has_its_current_gpu() -> None:
    with torch.cuda.device(1):
        assert torch.ones(1).cuda().device == SECOND and torch.cuda.current_device() == 1
        assert torch.accelerator.current_device_index() == 1
        with ThreadPoolExecutor() as pool:
            assert pool.submit(lambda: torch.ones(1).cuda()).result().device == FIRST
    seen = []
    x = torch.ones(1, device=SECOND, requires_grad=True)
    x.register_hook(lambda _: seen.append(torch.cuda.current_device()))
    with ThreadPoolExecutor() as pool:
        pool.submit((x * 2).sum().backward).result()
    assert seen == [1] and torch.cuda.current_device() == 0


def fake_tensors_are_on_gpus_too() -> None:
    with FakeTensorMode():
        layer = nn.Linear(2, 2, device=SECOND)
        output = layer(torch.ones(2).to(1)).mul_(2)
        output.sum().backward()
        assert output.is_cuda and output.device == layer.weight.grad.device == SECOND


def the_old_types_work() -> None:
    x = torch.cuda.FloatTensor([1, 2])
    assert (x.device, x.tolist(), x.type()) == (FIRST, [1, 2], "torch.cuda.FloatTensor")
    assert isinstance(x, torch.cuda.FloatTensor) and not isinstance(x, torch.cuda.HalfTensor)
    assert not isinstance(x, torch.FloatTensor) and x.type(torch.FloatTensor).is_cpu
    torch.set_default_tensor_type(torch.cuda.DoubleTensor)
    made = torch.ones(1)
    torch.set_default_tensor_type(torch.FloatTensor)
    assert made.type() == "torch.cuda.DoubleTensor" and torch.ones(1).is_cpu


def a_tensor_on_another_device_is_refused() -> None:
    cpu = torch.ones(2, 2)
    gpu = cpu.cuda()
    _all_raise(
        RuntimeError,
        MIXED,
        lambda: gpu + cpu,
        lambda: cpu @ gpu,
        lambda: gpu * cpu.to(1),
        lambda: gpu[0, 0] * cpu[0, 0].to(1),
        lambda: cpu * gpu.sum(),
        lambda: torch.tensor(0.0).add_(gpu.sum()),
        lambda: torch.cat([gpu, cpu]),
        lambda: torch.stack([gpu.sum(), cpu.sum()]),
        lambda: torch.add(gpu, gpu, out=cpu.clone()),
        lambda: gpu.clone().index_put_((cpu[0].long(),), cpu),
        lambda: gpu.masked_fill(cpu.bool(), 0),
        lambda: torch._foreach_add([gpu], [cpu]),
        lambda: nn.Linear(2, 2).cuda()(cpu),
        lambda: nn.Conv1d(2, 2, 1)(gpu),
        lambda: nn.Embedding(2, 2).cuda()(cpu.long()),
        lambda: F.cross_entropy(gpu, cpu[0].long()),
        lambda: F.scaled_dot_product_attention(*[gpu[None, None]] * 3, attn_mask=cpu),
    )
    with pytest.raises(
        RuntimeError, match=f"{MIXED}, but found at least two devices, cuda:0 and cpu!"
    ):
        gpu - cpu
    with pytest.raises(RuntimeError, match=r"indices should be either on cpu or .*\(cpu\)"):
        cpu[gpu.long()]


def what_cuda_lets_mix_is_not_refused() -> None:
    cpu = torch.tensor([[1.0, 2], [3, 4]])
    gpu = cpu.cuda()
    _same(gpu * torch.tensor(2.0), cpu * 2)
    _same(torch.tensor(2.0) - gpu, 2 - cpu)
    _same(gpu[cpu > 2], cpu[1])
    _same(torch.empty(2, 2).copy_(gpu.to(1).copy_(gpu)), cpu)
    _same(torch._foreach_neg([gpu, cpu, gpu.to(1)]), [-cpu] * 3)
    gpu[torch.tensor([0])] = torch.tensor(7.0)
    gpu[1] = cpu[0]
    assert gpu.tolist() == [[7, 7], [1, 2]]
    counts = torch.zeros(2)
    counts[torch.tensor([0])] = gpu[0, 0]
    assert counts.tolist() == [7, 0] and counts.fill_(gpu[1, 0]).tolist() == [1, 1]
    packed = nn.utils.rnn.pack_padded_sequence(gpu[..., None], [2, 1])
    assert packed.data.is_cuda and packed.batch_sizes.is_cpu
    scores = torch.randn(4, 1, 3).log_softmax(2)
    rest = torch.tensor([[1, 2]]), torch.tensor([4]), torch.tensor([2])
    _same(F.ctc_loss(scores.cuda(), *rest), F.ctc_loss(scores, *rest))


def other_mistakes_are_refused_in_cudas_words() -> None:
    gpu = torch.ones(2, 2, device=SECOND)
    with pytest.raises(TypeError, match="can't convert cuda:1 device type tensor to numpy. Use"):
        gpu.numpy()
    with pytest.raises(TypeError, match="can't convert cuda:1"):
        gpu.__array__()
    assert gpu.numpy(force=True).sum() == 4
    _all_raise(
        RuntimeError,
        "CUDA error: invalid device ordinal",
        lambda: gpu.to(2),
        lambda: gpu.cuda(2),
        lambda: torch.ones(1, device="cuda:2"),
        lambda: torch.ones(1, device=2),
        lambda: torch.cuda.set_device(2),
    )
    with pytest.raises(RuntimeError, match="\"addmm_cuda\" not implemented for 'Long'"):
        gpu.long() @ gpu.long()
    with pytest.raises(RuntimeError, match="expected scalar type BFloat16 but found Float"):
        nn.LayerNorm(2).to(SECOND)(gpu.bfloat16())
    with pytest.raises(RuntimeError, match="only dense CPU tensors can be pinned"):
        gpu.pin_memory()
    with pytest.raises(RuntimeError, match="Cannot re-initialize CUDA in forked subprocess"):
        list(DataLoader([1], num_workers=1, collate_fn=lambda rows: torch.tensor(rows).cuda()))


def an_error_in_a_backward_pass_reaches_the_caller() -> None:
    x = torch.ones(2, device=SECOND, requires_grad=True)
    y = x * 2
    y.register_hook(lambda gradient: gradient * torch.ones(2))
    with pytest.raises(RuntimeError, match=MIXED):
        y.sum().backward()

    class Failing(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, x: Tensor) -> Tensor:
            return x * 2

        @staticmethod
        def backward(context: Any, gradient: Tensor) -> Tensor:
            raise KeyError("backward")

    with pytest.raises(KeyError, match="backward"):
        checkpoint(Failing.apply, x, use_reentrant=True).sum().backward()


def what_is_not_simulated_says_so() -> None:
    gpu = torch.ones(2, 2, device=FIRST)
    table = nn.Embedding(2, 2, sparse=True).cuda()
    _all_raise(
        NotImplementedError,
        "trainyard's simulated GPU does not support",
        gpu.to_sparse,
        lambda: gpu.cpu().to_sparse().cuda(),
        lambda: gpu.cpu().to_sparse_csr().cuda().to_dense(),
        lambda: table(gpu.long()).sum().backward(),
        lambda: torch.nested.nested_tensor([gpu, gpu]) * 2,
        lambda: torch.cudnn_grid_sampler(gpu, gpu),
        lambda: torch.sparse_coo_tensor([[0]], [1.0], device="cuda"),
        lambda: torch.from_dlpack(gpu),
        lambda: gpu.__cuda_array_interface__,
        lambda: nn.DataParallel(nn.Linear(2, 2).cuda())(gpu),
        lambda: torch.cuda.caching_allocator_alloc(1),
        lambda: torch.cuda.get_device_properties(0).clock_rate,
        lambda: torch.cuda.cudart().cudaStreamCreate,
        torch.cuda.memory_snapshot,
        torch.cuda.current_blas_handle,
        torch.cuda.utilization,
        torch.cuda.MemPool,
    )


def memory_is_counted_for_each_gpu() -> None:
    gc.collect()
    torch.cuda.reset_peak_memory_stats(1)
    before = [torch.cuda.memory_allocated(index) for index in (0, 1)]

    def added() -> list[int]:
        return [torch.cuda.memory_allocated(index) - before[index] for index in (0, 1)]

    x = torch.ones(1000, device=SECOND)
    views = [x[1:], x.view(10, 100), x.detach()]
    assert added() == [0, 4096]
    (x * 2).sum()
    assert added() == [0, 4096] and torch.cuda.max_memory_allocated(1) == before[1] + 8192 + 512
    free, total = torch.cuda.mem_get_info(1)
    assert total - free > torch.cuda.memory_reserved(1) > torch.accelerator.memory_allocated(1)
    assert "Allocated memory" in torch.cuda.memory_summary(1)
    x.untyped_storage().resize_(0)
    assert added() == [0, 0] and views[0].untyped_storage().nbytes() == 0
    assert torch.zeros_like(x).sum() == 0
    with pytest.raises(RuntimeError, match="out of bounds for storage of size 0"):
        x.sum()
    x.untyped_storage().resize_(4000)
    assert x.fill_(2).sum() == 2000 and views[0].sum() == 1998
    del x, views
    assert added() == [0, 0]


def too_little_memory_is_refused() -> None:
    gc.collect()
    total = torch.cuda.get_device_properties(0).total_memory
    before = torch.cuda.memory_allocated()
    column = torch.ones(1 << 20, 1, device=FIRST)
    _all_raise(
        torch.OutOfMemoryError,
        "CUDA out of memory. Tried to allocate",
        lambda: torch.empty(total, device=FIRST),
        lambda: column * column.T,
    )
    torch.cuda.set_per_process_memory_fraction((before + (6 << 20)) / total)
    with pytest.raises(torch.cuda.OutOfMemoryError, match=r"allocate 4\.00 MiB\. GPU 0 has a"):
        column + 1
    with pytest.raises(torch.OutOfMemoryError):
        column.requires_grad_().max().backward()
    assert (column.to(1) + 1).is_cuda
    torch.cuda.set_per_process_memory_fraction(1.0)
    gc.collect()
    assert torch.cuda.memory_allocated() == before + (4 << 20)


def tensors_change_their_shapes_and_storages() -> None:
    x = torch.arange(4.0, device=SECOND)
    head = x[:2]
    x.resize_(2, 3)[1] = 9
    head += 1
    assert x.tolist() == [[1, 2, 2], [9, 9, 9]]
    assert torch.add(x, x, out=torch.empty(0, device=SECOND)).sum() == 64
    assert x.t_().unsqueeze_(0).shape == (1, 3, 2) and x.view(torch.int32).is_cuda
    assert torch.empty(0, device=SECOND).set_(x.untyped_storage()).tolist() == [1, 2, 2, 9, 9, 9]
    assert head.data_ptr() == x.data_ptr() != x.clone().data_ptr() and x.set_().numel() == 0
    with torch.inference_mode():
        assert (head * 2).is_inference() and not head.add_(1).is_inference()
    assert not (head * 2).is_inference()


def files_remember_the_gpu() -> None:
    x = torch.arange(6.0, device=SECOND).view(2, 3)
    for options in ({}, {"_use_new_zipfile_serialization": False}):
        torch.save([x, x[1]], file := io.BytesIO(), **options)
        for place, expected in [(None, SECOND), ("cpu", "cpu"), ({"cuda:1": "cuda:0"}, FIRST)]:
            whole, row = torch.load(io.BytesIO(file.getvalue()), place, weights_only=not options)
            row.zero_()
            assert whole.device == torch.device(expected)
            assert whole.tolist() == [[0, 1, 2], [0, 0, 0]]
    assert pickle.loads(pickle.dumps(x)).equal(x)


def moving_a_model_keeps_its_tied_weights() -> None:
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    weight = model[1].weight = model[0].weight
    for moved in (model.cuda, model.half, model.cpu):
        assert moved()[0].weight is model[1].weight is weight


def memory_can_be_pinned() -> None:
    (batch,) = DataLoader(torch.ones(2), batch_size=2, pin_memory=True)
    pinned = [batch, torch.ones(2).pin_memory()[1:], torch.ones(2, pin_memory=True)]
    assert all(tensor.is_pinned() and tensor[0] == 1 for tensor in pinned)
    assert not torch.ones(2).is_pinned() and not batch.cuda().is_pinned()
    assert batch.cuda(non_blocking=True).to("cpu", non_blocking=True).tolist() == [1, 1]


def each_gpu_has_a_generator_of_its_own() -> None:
    torch.manual_seed(3)
    of_cpu, saved = torch.get_rng_state(), torch.cuda.get_rng_state()

    def draw(device: Any) -> list[Tensor]:
        half = torch.full((32,), 0.5, device=device)
        drawn = [torch.randn(32, device=device), torch.randperm(32, device=device)]
        drawn += [F.dropout(half), half.bernoulli(), torch.poisson(half), torch.rand_like(half)]
        return [*drawn, half.multinomial(8), torch.normal(half, 1), torch.randint_like(half, 9)]

    first, second = draw(FIRST), draw(FIRST)
    assert not any(one.equal(other) for one, other in zip(first, second, strict=True))
    assert len(saved) == 16 and torch.get_rng_state().equal(of_cpu)
    _same(draw(SECOND), first)
    torch.cuda.set_rng_state(saved)
    _same(draw(FIRST), first)
    with pytest.raises(RuntimeError, match="RNG state is wrong size"):
        torch.cuda.set_rng_state(of_cpu)
    with pytest.raises(TypeError, match="RNG state must be a torch.ByteTensor"):
        torch.cuda.set_rng_state(saved.cuda())


def a_generator_serves_only_its_kind_of_device() -> None:
    own = torch.Generator(SECOND).manual_seed(1)
    twin = copy.deepcopy(own)
    _same(*[torch.rand(4, device=SECOND, generator=each) for each in (own, twin)])
    assert own.device == SECOND and own.get_offset() > 0
    assert isinstance(own, torch.Generator) and isinstance(torch.default_generator, torch.Generator)
    of_cpu = pickle.loads(pickle.dumps(torch.Generator()))
    assert torch.randperm(4, generator=of_cpu).is_cpu
    with pytest.raises(RuntimeError, match="Expected a 'cuda' device type for generator but found"):
        torch.rand(1, device=FIRST, generator=of_cpu)
    with pytest.raises(RuntimeError, match="Expected a 'cpu' device type for generator but found"):
        torch.randperm(4, generator=own)


def recomputation_repeats_its_dropout() -> None:
    for is_reentrant in (False, True):
        x = torch.ones(64, device=SECOND, requires_grad=True)
        y = checkpoint(F.dropout, x, use_reentrant=is_reentrant)
        y.sum().backward()
        assert x.grad.equal(y) and set(y.tolist()) == {0, 2}


def autocast_has_cudas_policies() -> None:
    layer, x = nn.Linear(4, 4).cuda(), torch.rand(2, 4, device=FIRST)
    for autocast, lower in [
        (torch.autocast("cuda"), torch.float16),
        (torch.autocast("cuda", torch.bfloat16), torch.bfloat16),
    ]:
        with autocast:
            y = checkpoint(layer, x, use_reentrant=False)
            assert [each.dtype for each in (y, y.relu(), y[0].dot(y[1]))] == [lower] * 3
            wide = [y.softmax(1), y.sum(), y.exp(), F.layer_norm(y, [4]), y[0].dot(x[0])]
            assert [each.dtype for each in wide] == [torch.float32] * 5
            assert (x.cpu() @ x.cpu().T).dtype == torch.float32
            with torch.autocast("cuda", enabled=False):
                assert layer(x).dtype == torch.float32
            with pytest.raises(RuntimeError, match="unsafe to autocast"):
                F.binary_cross_entropy(x, x)
        y.sum().backward()
        assert layer.weight.grad.dtype == layer(x).dtype == torch.float32
    nn.init.zeros_(layer.weight)
    with autocast:
        _same(layer(x)[0], layer.bias.bfloat16())
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.float32


def the_scaler_skips_a_step_that_overflows() -> None:
    for is_fused in (False, True):
        layer = nn.Linear(1, 1, bias=False).cuda()
        optimizer = torch.optim.AdamW(layer.parameters(), fused=is_fused)
        scaler = torch.amp.GradScaler(init_scale=2.0**16)
        changes = []
        for _ in range(2):
            before = layer.weight.item()
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                scaler.scale(layer(torch.ones(1, device=FIRST)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            changes.append(layer.weight.item() != before)
        assert changes == [False, True] and scaler.get_scale() == 2.0**15


def optimizers_give_the_cpus_bits() -> None:
    def steps(kind: Any, device: Any, **options: bool) -> Tensor:
        weight = nn.Parameter(torch.linspace(1, 2, 37).to(device))
        optimizer = kind([weight], lr=0.1, weight_decay=0.1, **options)
        for _ in range(3):
            weight.square().sum().backward()
            nn.utils.clip_grad_norm_(weight, 1.0)
            optimizer.step()
        return weight.detach()

    for kind in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
        for options in ({"fused": True}, {"foreach": True}):
            _same(steps(kind, SECOND, **options), steps(kind, "cpu", **options))


def layers_give_the_cpus_values() -> None:
    torch.manual_seed(0)
    images, rows = torch.randn(2, 3, 8, 8), torch.randn(5, 2, 8)
    for layer, inputs, tolerance in [
        (nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2)), images, 0),
        (nn.Sequential(nn.RMSNorm(8), nn.SiLU(), nn.LayerNorm(8), nn.GELU()), rows, 0),
        (nn.TransformerEncoderLayer(8, 2, 16, dropout=0), rows, 0),
        (nn.LSTM(8, 4), rows, 1e-5),
        (nn.GRU(8, 4), rows, 1e-5),
    ]:
        expected = _with_gradients(lambda x, layer=layer: layer(x)[0], "cpu", inputs)
        layer.to(SECOND)
        found = _with_gradients(lambda x, layer=layer: layer(x)[0], SECOND, inputs)
        _same(found, expected, tolerance)

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, batch_first=True), 1).eval()
    padding = torch.tensor([[False, True]] * 5)
    with torch.no_grad():
        unpadded = encoder(rows[:, :1])
        padded = encoder.cuda()(rows.cuda(), src_key_padding_mask=padding.cuda())
    _same(padded[:, :1], unpadded, 1e-5)

    def rotate(x: Tensor) -> Tensor:
        waves = torch.view_as_complex(x.view(10, 4, 2))
        return torch.view_as_real(waves.conj() @ torch.fft.fft(waves).T)

    _same(_with_gradients(rotate, SECOND, rows), _with_gradients(rotate, "cpu", rows))
    waves = torch.tensor([1 + 2j]).cuda()
    assert torch.cat([waves.conj(), waves]).tolist() == [1 - 2j, 1 + 2j]
    assert torch._foreach_mul([waves.conj().imag], 2)[0].tolist() == [-4]
    assert torch.histc(torch.tensor([0, 1, 1]).cuda(), 2, 0, 1).tolist() == [1, 2]
    half = rows[0].bfloat16().cuda()
    exact = half.float() @ half.float().T
    _same(
        [torch.mm(half, half.T, out_dtype=torch.float32), half @ half.T], [exact, exact.bfloat16()]
    )
    with pytest.raises(RuntimeError, match="same dtype"):
        half @ exact.new_ones(8, 1)
    halves = images.half(), torch.randn(2, 3, 3, 3).half()
    expected = _with_gradients(lambda x, w: F.conv2d(x.float(), w.float()).half(), "cpu", *halves)
    _same(_with_gradients(F.conv2d, SECOND, *halves), expected)


def attention_has_cudas_kernels_and_the_cpus_bits() -> None:
    names = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
            names.append(function.name())
            return function(*args, **kwargs)

    query, key, value = torch.randn(3, 2, 4, 5, 8)
    mask = torch.rand(5, 5) > 0.3
    attend = F.scaled_dot_product_attention
    for function in [
        lambda *inputs: attend(*inputs, is_causal=True, scale=0.5),
        lambda *inputs: attend(*inputs, mask.to(inputs[0].device)),
        lambda q, k, v: attend(q, k[:, :2], v[:, :2], enable_gqa=True),
        lambda q, k, v: attend(q, k, v[..., :4], q[..., :5]),
    ]:
        expected = _with_gradients(function, "cpu", query, key, value)
        _same(_with_gradients(function, SECOND, query, key, value), expected)
    for dtype, kernel in [(torch.bfloat16, "flash"), (torch.float32, "efficient")]:
        with Recorder():
            _with_gradients(attend, FIRST, query.to(dtype), key.to(dtype), value.to(dtype))
        assert f"aten::_scaled_dot_product_{kernel}_attention_backward" in names
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), pytest.raises(RuntimeError, match="No available"):
        attend(query.cuda(), key.cuda(), value.cuda())


def attention_with_dropout_has_the_right_gradients() -> None:
    def attend(*inputs: Tensor) -> Tensor:
        torch.cuda.manual_seed(0)
        return F.scaled_dot_product_attention(*inputs, None, 0.5, True, enable_gqa=True)

    inputs = [torch.randn(1, heads, 3, 2, device=FIRST).double() for heads in (2, 1, 1)]
    assert torch.autograd.gradcheck(attend, [each.requires_grad_() for each in inputs])
    ones = torch.ones(1, 64, 1, 2, device=FIRST)
    assert set(attend(ones, ones, ones).flatten().tolist()) == {0, 2}


def streams_events_and_questions_are_answered() -> None:
    stream = torch.cuda.Stream(1)
    start, end = torch.cuda.Event(True), torch.Event(enable_timing=True)
    start.record()
    with torch.cuda.stream(stream), torch.cuda.nvtx.range("side"):
        assert torch.cuda.current_stream() == stream != torch.cuda.default_stream()
        torch.ones(1, device="cuda").record_stream(stream)
    torch.cuda.current_stream().wait_event(stream.record_event(end))
    assert torch.cuda.current_stream() == torch.cuda.default_stream(0)
    assert start.elapsed_time(end) > 0
    assert torch.cuda.is_bf16_supported() and "H100" in torch.cuda.get_device_name(SECOND)
    with torch.autograd.profiler.emit_nvtx():
        assert torch.backends.cudnn.version() > 8000
    assert torch.accelerator.current_accelerator() == torch.device("cuda")
    assert torch.accelerator.device_count() == 2 and not torch.cuda.is_current_stream_capturing()


def the_profiler_sees_the_cpu() -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        torch.ones(1, device=FIRST).exp()
    assert "aten::exp" in [event.name for event in profiler.events()]


def _scripted(x: Tensor, device: torch.device) -> Tensor:
    return x + torch.tensor([1.0], device=device) + torch.ones(1, device=torch.device("cpu")).sum()


def libraries_can_script_and_define_operators() -> None:
    x = torch.ones(1, device=SECOND)
    # PyTorch 2.16 has no TorchScript.
    if hasattr(torch.jit, "script"):
        assert torch.jit.script(_scripted)(x, SECOND).item() == 3

    @torch.library.custom_op("tests::double", mutates_args=(), device_types="cuda")
    def double(x: Tensor, unused: torch.device) -> Tensor:
        return x * 2

    assert double(x, SECOND).item() == 2


def refusals_have_cudas_words() -> None:
    x, zero = torch.ones(2, 2, device=FIRST), torch.tensor(0)
    for words, call in {
        "but got mat1 is on cpu, different from other tensors on cuda:0": lambda: F.linear(
            x.cpu(), x, x[0]
        ),
        "but got target is on cpu": lambda: F.cross_entropy(x[0], zero),
        "but got index is on cpu": lambda: x.index_select(0, zero),
        "is on cpu, different": lambda: F.embedding(zero, x),
        '"baddbmm_cuda" not implemented': lambda: x[None].long().bmm(x[None].long()),
        '"addmv_impl_cuda" not implemented': lambda: x.long().mv(x[0].long()),
        "cannot pin 'torch.cuda.FloatTensor'": x.pin_memory,
        "Could not run 'aten::histogram'": x.histogram,
    }.items():
        _all_raise(RuntimeError, words, call)


def an_operator_that_is_called_directly_takes_the_current_gpu() -> None:
    to, one, current = torch.ops.aten.to, torch.ones(1), torch.device("cuda")
    with torch.cuda.device(1):
        moved = [to.device(one, current, torch.half), to(one, current, torch.half)]
        moved += [to.dtype_layout(one, device=current)]
    assert [tensor.device for tensor in moved] == [SECOND] * 3


def the_settings_of_cudas_libraries_can_be_read_and_changed() -> None:
    cuda = torch.backends.cuda
    cuda.cufft_plan_cache.clear()
    cuda.cufft_plan_cache[1].max_size = 7
    assert [cuda.cufft_plan_cache[index].max_size for index in range(2)] == [4096, 7]
    assert cuda.cufft_plan_cache.size == 0
    assert cuda.preferred_blas_library("cublaslt").name == "Cublaslt"
    assert cuda.preferred_linalg_library("cusolver").name == "Cusolver"
    assert cuda.is_flash_attention_available()
    for dtype, expected in [(torch.half, [True, True]), (torch.float, [False, True])]:
        query = torch.ones(1, 1, 8, 8, dtype=dtype, device=FIRST)
        call = cuda.SDPAParams(query, query, query, None, 0.0, False, False)
        assert [
            cuda.can_use_flash_attention(call),
            cuda.can_use_efficient_attention(call),
        ] == expected
    assert not cuda.can_use_cudnn_attention(call)
    lacking = [lambda: torch.cuda.Event().ipc_handle(), torch.cuda.GreenContext]
    _all_raise(NotImplementedError, "trainyard", *lacking)
