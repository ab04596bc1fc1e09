"""The table of the simulated GPU's kernels: which function runs which of PyTorch's operators."""

import functools
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ..dry import blanks, shapes
from ..dry import kernels as dry_kernels
from ..gpu import attention, autocast, cuda_only, kernels, pinning, sync_batch_norm
from ..gpu.errors import refusing
from . import gpu_internals as internals

Kernel = Callable[..., Any]

# These stand in for kernels that the CPU lacks, and are given tensors on the host.
_ON_HOST: dict[str, Kernel] = {
    "_scaled_dot_product_flash_attention": attention.flash,
    "_scaled_dot_product_flash_attention_backward": attention.flash_backward,
    "_scaled_dot_product_efficient_attention": attention.efficient,
    "_scaled_dot_product_efficient_attention_backward": attention.efficient_backward,
    "batch_norm_stats": sync_batch_norm.statistics,
    "batch_norm_gather_stats_with_counts": sync_batch_norm.combine_statistics,
    "batch_norm_elemt": sync_batch_norm.normalize,
    "batch_norm_backward_reduce": sync_batch_norm.sum_gradients,
    "batch_norm_backward_elemt": sync_batch_norm.input_gradient,
    "native_dropout": cuda_only.dropout,
    "histc": cuda_only.histogram,
    **{
        f"{product}.{variant}": functools.partial(cuda_only.wide_product, getattr(torch, product))
        for product in ("mm", "bmm", "addmm", "baddbmm")
        for variant in ("dtype", "dtype_out")
    },
}
_IN_FLOAT32 = ("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward")

# A dry run has these of CUDA's kernels too. With values, the CPU's bits count for more.
_ON_META: dict[str, Kernel] = {
    "_fused_rms_norm": shapes.rms_norm,
    "_fused_rms_norm_backward": shapes.rms_norm_backward,
    "_grouped_mm": shapes.grouped_product,
}
# What initializes weights on the CPU ends in these.
_INITIALIZING = "uniform_ normal_ fill_.Scalar zero_ erfinv_ clamp_".split()

# Like `empty`, these make tensors, and also take `device="cuda"`.
_FACTORIES_ON_HOST = ("_to_copy", "tril_indices", "triu_indices")

_ON_GPU: dict[str, Kernel] = {
    # The fallback would find the same kernels, but these views are too common for its detour.
    **{name: internals.cpu_kernel(f"aten::{name}") for name in ("as_strided", "view")},
    "resize_": kernels.resize,
    **dict.fromkeys(("histogram.bin_ct", "histogram.bins_tensor"), cuda_only.refuse_histogram),
    # `TransformerEncoder` then keeps its padding, where it would make a nested tensor.
    "_nested_tensor_from_mask_left_aligned": lambda tensor, mask: False,
    "set_": kernels.set_nothing,
    "set_.source_Storage": kernels.set_whole_storage,
    "set_.source_Storage_storage_offset": kernels.set_storage,
}

# These are made of other operators, so autograd sees their parts.
_COMPOSED: dict[str, Kernel] = {
    "scaled_dot_product_attention": attention.choose_kernel,
    "_thnn_fused_lstm_cell": cuda_only.lstm_cell,
    "_thnn_fused_gru_cell": cuda_only.gru_cell,
    "_has_compatible_shallow_copy_type": kernels.can_share_data,
}

_ON_CPU: dict[str, Kernel] = {"is_pinned": pinning.is_pinned, "_pin_memory": pinning.pinned_copy}

# PyTorch's own code for these suits any device, and running them on the host would be wrong: they
# make a view, read no values, or return a tensor that stays on the CPU.
_LEFT_ALONE = re.compile(
    r"(\w+_like|_?new_\w+|_unsafe_view|unsafe_split\w*|lift\w*|copy|is_pinned|_pin_memory|sym_\w+"
    r"|_has_same_storage_numel|is_same_size|dense_dim|is_coalesced|resize_as_|_resize_output_?"
    r"|shallow_copy_data_|_assert_tensor_metadata|_pack_padded_sequence|\w*(sparse|nested)\w*)(\.|$)"
)
# The CPU's kernels for these read no values.
_READ_NOTHING = ("is_set_to", "_efficientzerotensor")
_VIEW = re.compile(r"Tensor\(\w( -> \*)?\)")

# The usual ways to draw numbers on the CPU all end in one of these kernels.
_DRAWING = """randperm.generator_out normal_ uniform_ exponential_ random_ random_.from random_.to
    bernoulli_.float bernoulli_.Tensor bernoulli.out multinomial""".split()


def _registered(key: str) -> set[str]:
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


def _to_run_whole() -> set[str]:
    """PyTorch would take these apart, which is slow and rounds otherwise than the CPU does.

    The fallback serves the CPU's other operators.
    """
    on_cpu = _registered("CPU")
    found = on_cpu & _registered("CompositeImplicitAutograd")
    for key in ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"):
        found |= {name for name in _registered(key) if name in on_cpu or _computes(name)}
    return found


def _computes(name: str) -> bool:
    # Such a variant for `out=` calls the plain operator.
    if name.endswith("out") or _LEFT_ALONE.match(name):
        return False
    packet, _, variant = name.partition(".")
    arguments = str(torch._C._get_schema(f"aten::{packet}", variant)).partition("(")[2]
    is_factory = "Device?" in arguments
    return not is_factory and not _VIEW.search(arguments)


# The caller looks these up once, and so no run has to.
_WHOLE = _to_run_whole() | {"_chunk_cat.out", "split_with_sizes_copy.out"}
_CAST = _registered("AutocastCUDA")

# A kernel is dropped with its library.
_libraries: list[Any] = []
_for_operator = kernels.for_operator


def register(is_dry: bool) -> None:
    global _for_operator
    own: Any = dry_kernels if is_dry else kernels
    _for_operator = own.for_operator
    if is_dry:
        _ON_HOST.update(_ON_META)
        _COMPOSED["isfinite"] = dry_kernels.is_finite
        originals = {name: internals.cpu_kernel(f"aten::{name}") for name in _INITIALIZING}
        _implement("CPU", {name: blanks.skipping(run) for name, run in originals.items()})
        _implement("CPU", {"copy_": blanks.copying(internals.cpu_kernel("aten::copy_"))})
    factories = {"empty.memory_format": own.empty, "empty_strided": own.empty_strided}
    factories |= {name: _lazily(name) for name in _FACTORIES_ON_HOST}
    on_gpu = {name: _lazily(name) for name in _WHOLE | _ON_HOST.keys()}
    _implement("PrivateUse1", on_gpu | factories | _ON_GPU | _COMPOSED)
    _implement("AutogradPrivateUse1", _COMPOSED)
    _implement("CUDA", factories)
    _implement("CPU", _ON_CPU)
    _implement("AutocastPrivateUse1", {n: _casting(n) for n in _CAST})

    fallbacks = torch.library.Library("_", "IMPL")
    fallbacks.fallback(lambda op, *args, **kwargs: _kernel(op)(*args, **kwargs), "PrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for key in ("Sparse", "SparseCsr", "NestedTensor", "Quantized"):
        fallbacks.fallback(refusing("sparse, nested or quantized tensors"), f"{key}PrivateUse1")
    _libraries.append(fallbacks)


@functools.cache
def let_cpp_pin() -> None:
    """From now on, C++ can ask for pinned memory too. That slows many of the CPU's kernels."""
    pinning_kernel = functools.partial(pinning.make, internals.host_empty_strided)
    _implement("CPU", {"empty_strided": pinning_kernel})


@functools.cache
def guard_cpu_kernels() -> None:
    """From now on, the CPU's kernels refuse a GPU's generator. That slows them a little."""
    guarded = {name: internals.cpu_kernel(f"aten::{name}") for name in _DRAWING}
    _implement("CPU", {name: kernels.for_cpu_generators(run) for name, run in guarded.items()})


def _implement(key: str, table: dict[str, Kernel]) -> None:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, kernel in table.items():
            # `Library.impl` adds bookkeeping that would take a tenth of a second for all these.
            library.m.impl(name, key, kernel, False)
    _libraries.append(library)


def _overload(name: str) -> Any:
    packet, _, variant = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), variant or "default")


def _lazily(name: str) -> Kernel:
    """Looking at all operators would take longer than most runs."""
    kernel = None

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal kernel
        if kernel is None:
            kernel = _kernel(_overload(name))
        return kernel(*args, **kwargs)

    return run


def _casting(name: str) -> Kernel:
    return lambda *args, **kwargs: autocast.run(_overload(name), name, args, kwargs)


@functools.cache
def _kernel(overload: Any) -> Kernel:
    name = overload.name().removeprefix("aten::")
    operator = internals.describe(overload)
    is_random = torch.Tag.nondeterministic_seeded in overload.tags
    if name in _ON_HOST:
        is_random = is_random and not name.endswith("backward")
        return _for_operator(operator._replace(run=_ON_HOST[name], takes_generator=is_random))
    # An operator that a library has written in Python for CUDA may need nothing but PyTorch.
    custom = torch._library.custom_ops.OPDEFS.get(name)
    if custom and "cuda" in custom._backend_fns:
        return custom._backend_fns["cuda"]
    if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(overload.name(), "CPU"):
        return refusing(f"the operator {overload}, which has no kernel for the CPU")
    if overload.is_view or torch.Tag.inplace_view in overload.tags or name in _READ_NOTHING:
        return internals.cpu_kernel(overload)
    has_cpu_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), "CPU")
    if is_random and not has_cpu_kernel:
        return internals.cpu_kernel(overload)  # Its parts draw the numbers.
    if name in _IN_FLOAT32:
        operator = operator._replace(run=functools.partial(cuda_only.in_float32, operator.run))
    if name.startswith("_foreach"):
        return _for_operator(operator, on_mixed_devices=internals.cpu_kernel(overload))
    return _for_operator(operator)
