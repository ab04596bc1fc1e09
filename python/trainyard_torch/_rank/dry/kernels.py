"""Runs an operator in a dry run: it makes tensors of the right shapes, and values where cheap."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..checks import in_flight
from ..gpu import capture, costs, devices, holders, kernels
from ..gpu.allocator import allocators
from ..gpu.capture import tensors_in
from ..gpu.errors import unsupported
from ..gpu.memory import bytes_spanned
from ..patches import gpu_internals as internals
from ..patches.gpu_internals import Operator, storage_of
from . import blanks, memory, mistakes, plans, reads
from .plans import New, Plan, Same, replaced

Kernel = Callable[..., Any]

# A program whose shapes keep changing starts again from so many plans for an operator.
_MOST_PLANS = 4096
# Their values are not worth having: the CPU's kernels differ from CUDA's in what they take.
_NEVER_KNOWN = ("scaled_dot_product", "fused_rms_norm", "grouped_mm")
# What these give for unknown values is made up at once, as programs steer by it. All but the first,
# with which `torch.distributions` checks its arguments, give indices.
_MADE_UP = ("is_all_true", "topk", "sort", "argmax", "argmin", "max", "min", "multinomial")


def for_operator(operator: Operator, on_mixed_devices: Kernel | None = None) -> Kernel:
    known_plans: dict[object, Plan] = {}
    # These take rates and bounds that change in each step, and that decide no shape.
    has_floats = not (operator.is_pointwise or operator.name.startswith(("foreach", "fused")))
    has_floats |= operator.name in mistakes.FILLING
    is_product = costs.is_product(operator.name)
    may_copy = operator.name in kernels.COPYING

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if may_copy and _goes_to_host(args, kwargs):
            return _copy_to_host(operator, args, kwargs)
        if operator.needs_values and kernels.waits_for_values(operator, args, kwargs):
            return _with_values(operator, kernel, args, kwargs)
        tensors: list[Tensor] = []
        key = plans.signature((args, kwargs and tuple(kwargs.items()) or ()), tensors, has_floats)
        key = (key, costs.uses_tf32(operator.name)) if is_product else key
        plan = known_plans.get(key)
        if plan is None:
            if on_mixed_devices and len({each.device for each in tensors}) > 1:
                return on_mixed_devices(*args, **kwargs)
            if len(known_plans) == _MOST_PLANS:
                known_plans.clear()
            plan = known_plans[key] = plans.make(operator, args, kwargs)
        return _follow(plan, operator, args, kwargs, tensors)

    return kernel


def _follow(
    plan: Plan, operator: Operator, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]
) -> Any:
    if in_flight.claims:
        _tell_check(operator, args, kwargs)
    is_derived = False
    for tensor in tensors:
        if own := getattr(storage_of(tensor), "memory", None):
            is_derived = True
            if not own.size and tensor.numel():
                raise RuntimeError(f"{operator.name} was given a tensor whose storage has 0 bytes")
    for place, new in plan.resized:
        tensor = tensors[place]
        kernels.set_storage(tensor, storage_of(tensor), tensor.storage_offset(), *new.layout[:2])
    made: list[Tensor] = []
    kind = holders.ACTIVATIONS if is_derived else holders.OTHER
    result = _build(plan.result, plan.gpu, kind, tensors, made)
    if operator.takes_generator:
        args = list(args)
        kernels.pass_generator(operator, args, kwargs, plan.gpu)
    if graph := capture.current():
        _hold(graph, plan, operator, args, kwargs, tensors, made)
    if (
        plan.written
        or plan.is_cheap
        or operator.name in _MADE_UP
        or operator.name in mistakes.INDEXING
    ):
        _evaluate(plan, operator, args, kwargs, tensors, made)
    costs.launch(plan.gpu, plan.cost)
    if plan.cost.label[0] is costs.TRANSFER:
        kernels.end_transfer(plan.gpu, args, kwargs)
    return result


def _build(result: Any, gpu: int, kind: str, tensors: list[Tensor], made: list[Tensor]) -> Any:
    if type(result) is New:
        made.append(memory.new_tensor(allocators[gpu], result.layout, result.size, kind, False))
        return made[-1]
    if type(result) is Same:
        return tensors[result.place]
    if type(result) is list or type(result) is tuple:
        return type(result)([_build(each, gpu, kind, tensors, made) for each in result])
    return result


def _evaluate(
    plan: Plan,
    operator: Operator,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    tensors: Sequence[Tensor],
    made: Sequence[Tensor],
) -> None:
    """Gives the results their values, or leaves them unknown."""
    written = [tensors[place] for place in plan.written]
    for tensor in (*written, *made):
        if (own := getattr(storage_of(tensor), "memory", None)) and own.awaited:
            own.settle()
    if operator.name in mistakes.INDEXING:
        mistakes.check_indices(operator.name, args)
    if (
        plan.is_cheap
        and all(memory.is_known(tensors[place]) for place in plan.read)
        and all(map(_can_keep, written))
        and not operator.name.startswith(_NEVER_KNOWN)
    ):
        host_args, host_kwargs = replaced((list(args), kwargs), memory.values_of)
        if host_kwargs.get("device") is not None:
            host_kwargs["device"] = devices.CPU
        result = kernels.compute(operator.run, host_args, host_kwargs, allocators[plan.gpu])
        new = [each for each, how in _paired(result, plan.result) if type(how) is New]
        for tensor, values in zip(made, new, strict=True):
            _give(tensor, values)
        for tensor in written:
            if not tensor.is_cpu:
                storage_of(tensor).memory.learn()
        return
    for tensor in itertools.chain(written, made):
        if tensor.numel() and not tensor.is_cpu:
            memory.forget(tensor)
    if operator.name in _MADE_UP:
        _make_up(operator, args, kwargs, [*made, *written][-1])


def _paired(result: Any, planned: Any) -> list[tuple[Any, Any]]:
    if type(planned) is list or type(planned) is tuple:
        return [pair for each in zip(result, planned, strict=True) for pair in _paired(*each)]
    return [(result, planned)]


def _can_keep(tensor: Tensor) -> bool:
    own = getattr(storage_of(tensor), "memory", None)
    return not own or memory.is_cheap(own.size, tensor.dtype) and own.can_learn(tensor)


def _give(tensor: Tensor, values: Tensor | None) -> None:
    """The kernels for the CPU and for "meta" may differ in a workspace that they return."""
    if values is not None and values.shape == tensor.shape:
        memory.values_of(tensor).copy_(values)
        storage_of(tensor).memory.learn()


def _make_up(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], last: Tensor) -> None:
    """`last` is the last result of one of `_MADE_UP`."""
    if not last.numel() or not memory.is_cheap(storage_of(last).memory.size, last.dtype):
        return
    if operator.name == "is_all_true":
        reads.note("true")
        return _give(last, torch.ones((), dtype=torch.bool, device="cpu"))
    named = dict(zip(operator.arguments, args, strict=False)) | kwargs
    if operator.name in ("max", "min") and "dim" not in operator.arguments:
        return
    # A router picks its experts in turn, which is the best case for memory.
    reads.note("perfectly balanced indices")
    scores = args[0]
    axis = named.get("dim", None if operator.name.startswith("arg") else -1)
    choices = scores.numel() if axis is None or not scores.dim() else scores.shape[axis]
    picked = torch.arange(last.numel(), device="cpu") % choices
    if axis is None or last.dim() != scores.dim():
        return _give(last, picked.view(last.shape))
    shape = torch.empty(last.shape, device="meta").movedim(axis, -1).shape
    _give(last, picked.view(shape).movedim(-1, axis))


def _hold(graph: capture.Capture, plan: Plan, operator: Operator, *call: Any) -> None:
    """Each replay of a graph computes the known values again, and its capture leaves none."""
    args, kwargs, tensors, made = replaced(tuple(call), _as_view)
    for tensor in (tensors[place] for place in plan.written):
        if tensor.is_meta and memory.is_known(tensor):
            before = memory.values_of(tensor).clone()
            graph.undoing.append(functools.partial(_restore, tensor, before))
    if plan.written or plan.is_cheap:
        graph.add(functools.partial(_evaluate, plan, operator, args, kwargs, tensors, made))


def _restore(tensor: Tensor, values: Tensor) -> None:
    if memory.is_known(tensor):
        memory.values_of(tensor).copy_(values)


def _as_view(tensor: Tensor) -> Tensor:
    own = getattr(storage_of(tensor), "memory", None)
    return own.view(tensor) if own else tensor


def _tell_check(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    named = dict(zip(operator.arguments, args, strict=False)) | kwargs
    in_flight.note_kernel(replaced(named, _as_view), operator.written)


def _goes_to_host(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    device = kwargs.get("device")
    return args[0].is_cpu if device is None else not devices.is_gpu(device)


def _copy_to_host(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """A large copy of unknown values is left blank, and so takes none of this machine's memory."""
    source = args[0] if operator.name == "to_copy" else args[1]
    if operator.name == "to_copy" and kwargs["device"].type == "meta":
        return operator.run(internals.meta_like(source), **kwargs)
    if not kernels.is_non_blocking(args, kwargs):
        capture.forbid("a copy to the CPU")
    _tell_check(operator, args, kwargs)
    target = args[0]
    if operator.name == "to_copy":
        like = operator.run(internals.meta_like(source), **kwargs | {"device": "meta"})
        target = internals.host_empty_strided(like.size(), like.stride(), dtype=like.dtype)
    internals.meta_like(source).expand(target.shape)
    if memory.is_known(source) or target.nbytes < blanks.LEAST_BYTES:
        target.copy_(memory.read(source))
    else:
        reads.note("0")
        blanks.mark(target)
    costs.launch(source.device.index, costs.of_transfer(target))
    kernels.end_transfer(source.device.index, args, kwargs)
    return target


def _with_values(
    operator: Operator, kernel: Kernel, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """The result or its shape depends on values, so they are read."""
    capture.forbid(f"{operator.name}, as in .item() or `if tensor:`")
    if operator.name == "index":
        indices = [
            each.nonzero().unbind(1) if kernels.is_mask(each) else [each] for each in args[1]
        ]
        return kernel(args[0], [index for each in indices for index in each], **kwargs)
    _tell_check(operator, args, kwargs)
    gpu = next(each.device for each in tensors_in(list(args)) if each.is_cuda)
    if operator.resizes:
        raise unsupported(f"out= of {operator.name} in a dry run")
    host_args = replaced(list(args), memory.read)
    result = kernels.compute(operator.run, host_args, kwargs, allocators[gpu.index])
    costs.launch(gpu.index, costs.rule_for(operator)(host_args, kwargs, result))
    kernels.wait_for_stream(gpu.index)
    return replaced(result, lambda values: _upload(values, gpu.index))


def _upload(values: Tensor, gpu: int) -> Tensor:
    size, stride, dtype = values.size(), values.contiguous().stride(), values.dtype
    layout = size, stride, 0, dtype
    tensor = memory.new_tensor(allocators[gpu], layout, values.nbytes, holders.ACTIVATIONS, False)
    if memory.is_cheap(values.nbytes, dtype):
        _give(tensor, values)
    return tensor


def empty(size: Sequence[int], *, memory_format: Any = None, **options: Any) -> Tensor:
    like = internals.plain_empty(size, device="meta", memory_format=memory_format)
    return empty_strided(size, like.stride(), **options)


def empty_strided(size: Sequence[int], stride: Sequence[int], **options: Any) -> Tensor:
    dtype = options.get("dtype") or torch.get_default_dtype()
    layout = torch.Size(size), tuple(stride), 0, dtype
    allocator = kernels.allocator_of(options["device"])
    spanned = bytes_spanned(size, stride, dtype)
    return memory.new_tensor(allocator, layout, spanned, holders.OTHER, True)


def is_finite(tensor: Tensor) -> Tensor:
    """An unknown number counts as 1.0, and false would end a program that checks its loss."""
    is_float = tensor.is_floating_point() or tensor.is_complex()
    if is_float and memory.is_known(tensor):
        return (tensor == tensor) & (tensor.abs() != torch.inf)
    if is_float:
        reads.note("true")
    if memory.is_cheap(tensor.numel(), torch.bool):
        return torch.ones_like(tensor, dtype=torch.bool)
    return torch.ones((), dtype=torch.bool, device=tensor.device).expand(tensor.shape)
