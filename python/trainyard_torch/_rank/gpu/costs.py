"""What each kernel takes: its operations and its bytes, at the rates of the GPU."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ..._frames import Owner, owner_of_caller
from ..._measures import Label
from ..._native import KernelTimes
from .. import node
from ..patches.gpu_internals import Operator
from . import capture, streams

MATRIX = "matrix products"
ATTENTION = "attention"
OTHER = "other kernels"
TRANSFER = "copies to and from the host"

# The bytes a second of PCIe 5 and 4, with 16 lanes.
_PCIE_5, _PCIE_4 = 50e9, 25e9
# The rate of products of each size of type, as a share of that of bf16. Those of 4 bytes are
# without tensor cores.
_RATES = {1: 2.0, 2: 1.0, 4: 1 / 16, 8: 1 / 16, 16: 1 / 64}
_TF32_RATE = 0.5
# An operator without a rule may be large if its tensors have so many bytes.
_LARGE = 1 << 20
_MOST_SIZES = 64
# `isinstance` is slow to say that something is no tensor.
NUMBERS = frozenset((int, float, bool, type(None)))

_PRODUCTS = "mm bmm mv dot vdot int_mm scaled_mm scaled_mm_v2 grouped_mm scaled_grouped_mm".split()
_ADDED_PRODUCTS = "addmm baddbmm addbmm addmv addmm_activation".split()
# These give their first argument new values, and do not read it.
OVERWRITING = frozenset(
    "copy fill zero normal uniform random bernoulli exponential foreach_copy foreach_zero".split()
)
# These touch their first argument only where the others point.
_INDEXING = """embedding gather index unsafe_index index_select take nll_loss_forward
    nll_loss2d_forward nll_loss_backward nll_loss2d_backward""".split()
_SCATTERING = """index_put index_put_impl index_add index_copy index_fill scatter scatter_add
    scatter_reduce masked_scatter put""".split()
# Their time is about that of reading and writing their tensors, as for all pointwise operators,
# reductions, and those whose names have one of the parts below.
_STREAMING = """to_copy clone cat stack chunk_cat repeat repeat_interleave flip roll tril triu
    arange linspace eye randperm local_scalar_dense equal allclose nonzero nonzero_static
    masked_select masked_fill bincount histc topk sort searchsorted bucketize multinomial isin
    polar complex one_hot glu assert_async tril_indices triu_indices
    is_all_true is_any_true""".split()
_STREAMING_PARTS = """foreach_ fused_ amp_ softmax _norm _loss entropy dropout pool upsample _pad
    _copy _scatter embedding cum unique elu sigmoid tanh softplus silu mish hardswish threshold
    slice_backward select_backward diagonal_backward unfold_backward floor_divide rsub
    shift""".split()


class Cost(NamedTuple):
    label: Label
    seconds: float
    operations: float = 0.0


class _Totals:
    def __init__(self) -> None:
        self.operations = 0.0
        # Each of these operators says whether it may have been large.
        self.without_rule: dict[str, bool] = {}
        self.is_compiled = False


totals = _Totals()

# It is given a kernel's arguments, keywords and result, with tensors on the CPU or on "meta".
Rule = Callable[[Sequence[Any], dict[str, Any], Any], Cost]


def launch(index: int, cost: Cost) -> None:
    """Puts a kernel on the current stream of a GPU."""
    stream = streams.current_on(index)
    if graph := capture.current():
        graph.add(functools.partial(_run, stream, cost))
        cost = Cost(cost.label, 0.0)
    _run(stream, cost)


def _run(stream: streams.Stream, cost: Cost) -> None:
    totals.operations += cost.operations
    stream.track.run(cost.label, cost.seconds)


def of_transfer(tensor: Tensor) -> Cost:
    rate = _PCIE_4 if node.current().gpu.model.startswith("a100") else _PCIE_5
    seconds = _times().seconds(0, 0, 0) + tensor.nbytes / rate
    return Cost((TRANSFER, "copy"), seconds)


def is_product(name: str) -> bool:
    return _counter_of(name) in (_of_product, _of_convolution)


def uses_tf32(name: str) -> bool:
    """Whether a product of float32 would now run on tensor cores."""
    backend = torch.backends.cudnn.conv if "convolution" in name else torch.backends.cuda.matmul
    return "attention" in name or backend.fp32_precision == "tf32"


def rule_for(operator: Operator) -> Rule:
    name = operator.name
    count = _counter_of(name)
    kind = ATTENTION if count is _of_attention else MATRIX if count else OTHER
    label = kind, name
    has_rule = bool(count) or operator.is_pointwise or operator.is_reduction or _is_streaming(name)
    # Most kernels come again and again with the same sizes.
    cost = functools.lru_cache(_MOST_SIZES)(functools.partial(_cost, label))
    written = [at for at, each in enumerate(operator.arguments) if each in operator.written]

    def rule(args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Cost:
        moved = _bytes_moved(name, written, args, kwargs, result)
        if not has_rule:
            totals.without_rule[name] = totals.without_rule.get(name, False) or moved >= _LARGE
        if not count:
            return cost(moved)
        operations, dtype = count(operator, args, result)
        return cost(moved, operations, _rate(dtype, name))

    return rule


def _cost(label: Label, moved: int, operations: int = 0, rate: float = 1.0) -> Cost:
    scaled = operations / rate
    matrix, attention = (0, scaled) if label[0] is ATTENTION else (scaled, 0)
    return Cost(label, _times().seconds(matrix, attention, moved), operations)


def noting_compilation(compile: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compile)
    def note(*args: Any, **kwargs: Any) -> Any:
        is_programs = owner_of_caller() < Owner.TORCH or bool(args) and isinstance(args[0], Module)
        totals.is_compiled |= is_programs and not kwargs.get("disable")
        return compile(*args, **kwargs)

    return note


@functools.cache
def _times() -> KernelTimes:
    return KernelTimes(node.current().gpu)


def _is_streaming(name: str) -> bool:
    is_listed = name in OVERWRITING or name in (*_INDEXING, *_SCATTERING, *_STREAMING)
    return is_listed or any(part in name for part in _STREAMING_PARTS)


def _bytes_moved(
    name: str, written: Sequence[int], args: Sequence[Any], kwargs: dict[str, Any], result: Any
) -> int:
    if name in _INDEXING:
        return _bytes([result]) * (1 if name.endswith("backward") else 2)
    if written and name in _SCATTERING:
        return 3 * _bytes(args[1:])
    read = _bytes(args[1:] if written and name in OVERWRITING else args)
    if result is not None:
        return read + _bytes([result])
    return read + _bytes([*(args[at] for at in written if at < len(args)), kwargs.get("out")])


def _bytes(values: Sequence[Any]) -> int:
    """Those of the tensors among the values. An expanded tensor is read only once."""
    total = 0
    for value in values:
        kind = type(value)
        if kind is list or kind is tuple:
            total += _bytes(value)
        elif kind is Tensor or kind not in NUMBERS and isinstance(value, Tensor):
            if value.is_contiguous() or 0 not in (strides := value.stride()):
                total += value.nbytes
            else:
                sizes = [size for size, stride in zip(value.size(), strides, strict=True) if stride]
                total += math.prod(sizes) * value.itemsize
    return total


def _rate(dtype: torch.dtype, name: str) -> float:
    return _TF32_RATE if dtype is torch.float32 and uses_tf32(name) else _RATES[dtype.itemsize]


def _counter_of(name: str) -> Callable[[Operator, Sequence[Any], Any], tuple[int, Any]] | None:
    """It gives a kernel's operations, and the type in which it does them."""
    if name in _PRODUCTS or name in _ADDED_PRODUCTS:
        return _of_product
    if name.startswith("scaled_dot_product"):
        return _of_attention
    return _of_convolution if name in ("convolution", "convolution_backward") else None


def _of_product(operator: Operator, args: Sequence[Any], result: Any) -> tuple[int, Any]:
    left, right = args[1:3] if operator.name in _ADDED_PRODUCTS else args[:2]
    columns = right.shape[-1] if right.dim() > 1 else 1
    # If only the left matrices are grouped, each takes its own columns of the right one.
    groups = len(left) if left.dim() > right.dim() > 1 else 1
    return 2 * left.numel() * columns // groups, left.dtype


def _of_attention(operator: Operator, args: Sequence[Any], result: Any) -> tuple[int, Any]:
    """Going backward takes five products for two, as it makes the scores again."""
    named = dict(zip(operator.arguments, args, strict=False))
    query, key, value = named["query"], named["key"], named["value"]
    rows, columns = query.shape[2], key.shape[2]
    pairs = rows * columns
    if named.get("is_causal"):
        side = min(rows, columns)
        pairs = side * (side + 1) // 2 + (rows - side) * columns
    operations = 2 * query.shape[0] * query.shape[1] * pairs * (query.shape[3] + value.shape[3])
    return operations * 5 // 2 if operator.name.endswith("backward") else operations, query.dtype


def _of_convolution(operator: Operator, args: Sequence[Any], result: Any) -> tuple[int, Any]:
    named = dict(zip(operator.arguments, args, strict=False))
    weight = named["weight"]
    output = named.get("grad_output", result)
    points = named["input"] if named["transposed"] else output
    passes = sum(named["output_mask"][:2]) if "output_mask" in named else 1
    return 2 * passes * points.numel() * math.prod(weight.shape[1:]), weight.dtype
