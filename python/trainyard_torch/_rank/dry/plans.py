"""What an operator makes of operands of some shapes. PyTorch's kernel for "meta" is asked once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..gpu import costs, dtypes, kernels, placement
from ..gpu.capture import tensors_in
from ..gpu.errors import unsupported
from ..gpu.memory import Layout, bytes_spanned
from ..patches import gpu_internals as internals
from ..patches.gpu_internals import Operator, device_of
from . import memory, mistakes

_AS_THEY_ARE = frozenset((int, float, bool, str, type(None)))


class New(NamedTuple):
    """A result that is a new tensor."""

    layout: Layout
    size: int


class Same(NamedTuple):
    """A result that is one of the call's tensors, by its place among them."""

    place: int


class Plan(NamedTuple):
    gpu: int
    # The operator's result, with `New` and `Same` for its tensors.
    result: Any
    # These three have places among the call's tensors.
    read: Sequence[int]
    written: Sequence[int]
    resized: Sequence[tuple[int, New]]
    # Whether the values of all new tensors are worth keeping.
    is_cheap: bool
    cost: costs.Cost


def signature(values: Any, tensors: list[Tensor], has_floats: bool) -> tuple[Any, ...]:
    """All that a plan depends on. It also lists the tensors among the values."""
    found = []
    for value in values:
        kind = type(value)
        if kind is float and not has_floats:
            value = float
        elif kind in _AS_THEY_ARE:
            value = kind, value
        elif isinstance(value, Tensor):
            tensors.append(value)
            value = value.size(), value.stride(), value.dtype, device_of(value)
        elif kind is list or kind is tuple:
            value = signature(value, tensors, has_floats)
        elif isinstance(value, internals.HostGenerator):
            value = None
        found.append(value)
    return tuple(found)


def replaced(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """Changes each tensor in the arguments or the result of an operator."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        return {name: replaced(each, change) for name, each in value.items()}
    if isinstance(value, list):
        return [replaced(each, change) for each in value]
    return tuple(replaced(each, change) for each in value) if isinstance(value, tuple) else value


def make(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Plan:
    originals = list(tensors_in([args, list(kwargs.values())]))
    gpus = [each.device.index for each in originals if each.is_cuda]
    meta_args, meta_kwargs = replaced((list(args), kwargs), _without_values)
    if kwargs.get("device") is not None:
        gpus.insert(0, kernels.allocator_of(kwargs["device"]).index)
        meta_kwargs["device"] = "meta"
    elif len({each.device for each in originals}) > 1:
        placement.check(operator, args, kwargs)
    if check_types := dtypes.rule_for(operator.name):
        check_types(
            replaced(list(args), lambda each: torch.empty(0, dtype=each.dtype, device="cpu"))
        )
    tensors = list(tensors_in([meta_args, list(meta_kwargs.values())]))
    places = {id(tensor): place for place, tensor in enumerate(tensors)}
    named = dict(zip(operator.arguments, meta_args, strict=False)) | meta_kwargs
    mistakes.check_types_and_shapes(operator.name, named)
    outputs = {name: named.get(name) for name in operator.written}
    if operator.name == "amp_foreach_non_finite_check_and_unscale":
        del outputs["found_inf"]  # So `GradScaler` finds no overflow.
    if "momentum" in named and "running_mean" in named and named.get("training", True):
        # Their schemas do not say that these kernels change the statistics.
        outputs |= {name: named[name] for name in ("running_mean", "running_var")}
    written = [places[id(tensor)] for tensor in tensors_in(list(outputs.values()))]
    overwritten = written if operator.resizes or operator.name in costs.OVERWRITING else []
    result = _ask(operator, meta_args, meta_kwargs)
    made = [_describe(each) for each in tensors_in(result) if id(each) not in places]
    is_upload = operator.name in kernels.COPYING and any(each.is_cpu for each in originals)
    rule = costs.rule_for(operator)
    return Plan(
        gpus[0],
        replaced(result, lambda t: Same(places[id(t)]) if id(t) in places else _describe(t)),
        [place for place in range(len(tensors)) if place not in overwritten],
        written,
        [
            (at, _describe(tensors[at]))
            for at in written
            if tensors[at].shape != originals[at].shape
        ],
        all(memory.is_cheap(each.size, each.layout[3]) for each in made),
        costs.of_transfer(result) if is_upload else rule(meta_args, meta_kwargs, result),
    )


def _without_values(tensor: Tensor) -> Tensor:
    """A tensor on the CPU without dimensions stands for a number."""
    if tensor.is_cpu and not tensor.dim():
        return tensor.detach()
    return internals.meta_like(tensor)


def _ask(operator: Operator, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if operator.name == "to_copy" and args[0].is_cpu:
        args[0] = args[0].to("meta")
    for place, each in enumerate(args):
        args[place] = None if isinstance(each, internals.HostGenerator) else each
    if operator.takes_generator and "generator" not in operator.arguments[: len(args)]:
        kwargs = kwargs | {"generator": None}
    try:
        with internals.without_any_autocast():
            return operator.run(*args, **kwargs)
    except NotImplementedError as error:
        if "meta" not in str(error).lower():
            raise
        # So it is with some fused optimizers, which work in place.
        if not operator.has_results:
            return None
        what = f"the operator {operator.name} in a dry run, as PyTorch cannot tell its shapes"
        raise unsupported(what) from None


def _describe(tensor: Tensor) -> New:
    if tensor.layout is not torch.strided:
        raise unsupported("sparse, nested or quantized tensors")
    size, stride, dtype = tensor.size(), tensor.stride(), tensor.dtype
    return New((size, stride, 0, dtype), bytes_spanned(size, stride, dtype))
