"""The patches for CUDA. They apply only with `fake_cuda`."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.jit._builtins

from ..patching import Patch, Replacement, by

# These functions of a build for CUDA do not reach the driver.
_HARMLESS = (
    "_cuda_getArchFlags",
    "_cuda_getCompiledVersion",
    "_cuda_get_cudnn_benchmark_limit",
    "_cuda_set_cudnn_benchmark_limit",
    "_cuda_isHistoryEnabled",
)
_FOR_THE_DRIVER = ("_cuda_", "_nccl_")
# `nn.DataParallel` is made of these.
_FOR_DATA_PARALLEL = ("_scatter", "_gather", "_broadcast", "_broadcast_coalesced")

_LEGACY_TYPES = "BFloat16 Bool Byte Char Double Float Half Int Long Short".split()


def table() -> list[Patch]:
    sections = _names_of_devices, _storages, _pinned_memory, _computing, _libraries, _driver
    return [patch for section in sections for patch in section()]


def _names_of_devices() -> list[Patch]:
    from ..gpu import disguise
    from ..gpu.disguise import around

    fake_tensor = "torch._subclasses.fake_tensor.FakeTensor"
    converting = around(disguise.with_backend_devices)
    return [
        Patch(
            f"torch.Tensor.device torch.UntypedStorage.device {fake_tensor}.device",
            disguise.DeviceAttribute,
            "Programs and libraries choose their paths by it.",
        ),
        Patch("torch.Tensor.is_cuda", disguise.IsCudaAttribute, "The same holds for this."),
        Patch(
            "torch.device",
            _known_to_torchscript("device", by(disguise.AnyDevice)),
            "`torch.device(0)` has to be `cuda:0`.",
        ),
        Patch(
            "torch.Tensor.to",
            converting,
            "C++ would ask the driver which GPU is current, and copy a tensor to where it is.",
        ),
        Patch("torch.Tensor.cuda", around(disguise.cuda), "The same holds for this."),
        Patch(
            _within("torch.ops.aten.to", "_op device._op dtype_layout._op"),
            converting,
            "The same holds for these, which exported graphs call.",
        ),
        *(
            Patch(
                f"torch.{name}",
                _known_to_torchscript(name, converting),
                "C++ would ask the driver which GPU is current.",
            )
            for name in ("as_tensor", "asarray", "sparse_coo_tensor")
        ),
        Patch(
            "torch.tensor",
            _known_to_torchscript("tensor", around(disguise.tensor_from_data)),
            "The same holds for this, and it takes `pin_memory`.",
        ),
        Patch(
            "torch.utils._device.DeviceContext.__torch_function__",
            around(disguise.with_default_device),
            "It is behind `torch.set_default_device` and `with torch.device(...)`.",
        ),
        Patch(
            f"torch.Tensor._make_wrapper_subclass {fake_tensor}.__new__",
            converting,
            "Autograd aborts the process at a tensor that says `cuda` to C++.",
        ),
        Patch(
            "torch._C._nn._parse_to",
            around(disguise.first_result_to_cuda),
            "`Module.to(0)` shows its result to the module.",
        ),
        Patch(
            f"{fake_tensor}._find_common_device",
            lambda find: staticmethod(disguise.StandIn(find, disguise.first_result_to_cuda)),
            "Its result is compared with a fake tensor's `device`.",
        ),
        Patch(
            "torch._C._group_tensors_by_device_and_dtype",
            around(disguise.grouping_by_cuda),
            "Optimizers choose their kernels by its keys.",
        ),
        Patch("torch.Tensor.numpy", around(disguise.numpy), "Its error names the device."),
        Patch(
            "torch.Tensor.__dlpack__",
            around(disguise.exporting),
            "Another library would read a made-up address.",
        ),
        Patch(
            "torch.Tensor.__cuda_array_interface__",
            by(property(disguise.refuse_array_interface)),
            "Another library would read a made-up address.",
        ),
        Patch("torch.Tensor.new_tensor", around(disguise.new_tensor), "C++ would take GPU 0."),
        Patch("torch.Tensor.new", around(disguise.new), "C++ would take GPU 0."),
        Patch(
            " ".join(f"torch.cuda.{name}Tensor" for name in _LEGACY_TYPES),
            disguise.legacy_type,
            "Older libraries make tensors with them, and test for them.",
        ),
        Patch("torch.Tensor.type", around(disguise.type_of), "It takes and names those types."),
        Patch(
            "torch.set_default_tensor_type",
            around(disguise.set_default_type),
            "It takes those types.",
        ),
    ]


def _storages() -> list[Patch]:
    from ..gpu import errors, storages

    storage = "torch.UntypedStorage"
    on_host = "__getitem__ __setitem__ copy_ fill_ _byteswap _write_file _set_from_file"
    return [
        Patch(f"{storage}.__new__", storages.making, "C++ has no allocator for these GPUs."),
        Patch(f"{storage}.new", storages.making_alike, "C++ has no allocator for these GPUs."),
        Patch(f"{storage}.resize_", storages.resizing, "FSDP frees parameters with it."),
        Patch(f"{storage}.resizable", storages.always_resizable, "C++ could not resize it."),
        Patch(_within(storage, "size nbytes __len__"), storages.sizing, "C++ has a made-up size."),
        Patch(_within(storage, on_host), storages.on_host, "C++ has a made-up address."),
        Patch(
            f"{storage}._share_cuda_",
            by(errors.refusing("sending its tensors to another process; send tensor.cpu()")),
            "It would reach the driver.",
        ),
    ]


def _pinned_memory() -> list[Patch]:
    from ..gpu import pinning
    from ..gpu.disguise import around
    from . import gpu_kernels

    def making_ddp(make: Callable[..., None], ddp: Any, *args: Any, **kwargs: Any) -> None:
        make(ddp, *args, **kwargs)
        if getattr(ddp, "find_unused_parameters", False):
            gpu_kernels.let_cpp_pin()

    def fixing_graph(fix: Callable[[Any], None], reducer: Any) -> None:
        gpu_kernels.let_cpp_pin()
        fix(reducer)

    factories = """empty empty_strided zeros ones full arange rand randn randint randperm empty_like
        zeros_like ones_like full_like"""
    no_allocator = "C++ has no allocator for pinned memory."
    return [
        *(
            Patch(f"torch.{name}", _known_to_torchscript(name, around(pinning.make)), no_allocator)
            for name in factories.split()
        ),
        Patch(
            _within("torch.Tensor", "new_empty new_zeros new_ones new_full"),
            around(pinning.make),
            no_allocator,
        ),
        Patch("torch.Tensor.pin_memory", around(pinning.pin), "Its error names the device."),
        Patch(
            "torch.nn.parallel.DistributedDataParallel.__init__",
            around(making_ddp),
            "DDP keeps its map of unused parameters in pinned memory.",
        ),
        Patch(
            "torch.distributed.Reducer._set_static_graph",
            around(fixing_graph),
            "It has that map for a static graph too.",
        ),
    ]


def _computing() -> list[Patch]:
    from ..gpu import autocast, backward, costs, disguise, generator
    from . import gpu_kernels

    return [
        Patch(
            "torch.autograd.Variable._execution_engine",
            backward.Engine,
            "A backward pass has to run in the thread that starts it.",
        ),
        Patch(
            "torch.set_autocast_enabled",
            autocast.switching_the_backend_too,
            "Autocast for CUDA leaves the backend's tensors alone.",
        ),
        Patch(
            "torch.clear_autocast_cache",
            autocast.clearing_our_cache_too,
            "Weights that were cast go stale at the end of the region.",
        ),
        Patch(
            "torch.Generator",
            by(disguise.any_generator(gpu_kernels.guard_cpu_kernels)),
            "A backend in Python cannot give C++ a generator.",
        ),
        Patch("torch.cuda.default_generators", by(generator.defaults), "The driver makes them."),
        Patch(
            "torch.backends.cudnn.is_acceptable",
            by(lambda tensor: False),
            "Recurrent layers would hand their weights to cuDNN.",
        ),
        Patch(
            "torch.distributed.Logger.set_runtime_stats_and_log",
            _only_without_gpus,
            "DDP has no timer for the backend, and would warn of that on every rank.",
        ),
        Patch(
            "torch.futures.Future.__init__",
            disguise.around(lambda make, future, *, devices=None: make(future)),
            "A future with devices would record CUDA's events.",
        ),
        Patch(
            "torch.autograd.profiler.profile.__init__",
            disguise.around(_profiling_the_cpu),
            "The profiler would reach the driver.",
        ),
        Patch(
            "torch.autograd.profiler.emit_nvtx.__init__",
            disguise.around(lambda make, self, *args, **kwargs: make(self, enabled=False)),
            "Only NVIDIA's profiler would read its marks.",
        ),
        Patch(
            "torch.compile",
            costs.noting_compilation,
            "The answer says what it assumes of compiled code.",
        ),
    ]


def _libraries() -> list[Patch]:
    from ..gpu import attention, driver

    backends = "torch.backends.cuda"
    blas = driver.Setting(torch._C._BlasBackend.Cublas)
    linalg = driver.Setting(torch._C._LinalgBackend.Default)
    replacements = {
        "torch._C._is_flash_attention_available": driver.answering(True),
        "torch._C._can_use_flash_attention": attention.can_use_flash,
        "torch._C._can_use_mem_efficient_attention": attention.can_use_efficient,
        "torch._C._can_use_cudnn_attention": attention.can_use_cudnn,
        "torch._C._get_blas_preferred_backend": blas.read,
        "torch._C._set_blas_preferred_backend": blas.write,
        "torch._C._get_linalg_preferred_backend": linalg.read,
        "torch._C._set_linalg_preferred_backend": linalg.write,
        f"{backends}.cuFFTPlanCache.clear": driver.answering(None),
    }
    no_library = "CUDA's libraries are missing, or would reach the driver."
    return [
        *(Patch(name, by(new), no_library) for name, new in replacements.items()),
        # Their class cannot read these two, so they seem to be missing.
        Patch(f"{backends}.cuFFTPlanCache.size", by(0), no_library, may_be_missing=True),
        Patch(f"{backends}.cuFFTPlanCache.max_size", by(4096), no_library, may_be_missing=True),
    ]


def _driver() -> list[Patch]:
    from ..gpu import devices, driver, errors, generator, memory, ownership, streams
    from ..gpu.driver import answering

    nothing = answering(None)
    # The functions in Python above these keep their checks of arguments.
    in_cpp: dict[str, Callable[..., object]] = {
        "_get_accelerator _accelerator_getAccelerator": answering(torch.device("cuda")),
        "_cuda_init": devices.initialize,
        "_cuda_getDevice _accelerator_getDeviceIndex": devices.current,
        "_cuda_setDevice _accelerator_setDeviceIndex": ownership.choose,
        "_cuda_exchangeDevice _cuda_maybeExchangeDevice": devices.exchange,
        "_accelerator_exchangeDevice _accelerator_maybeExchangeDevice": devices.exchange,
        "_cuda_synchronize _accelerator_synchronizeDevice": driver.synchronize,
        "_accelerator_getStream": streams.current,
        "_accelerator_setStream": streams.make_current,
        "_accelerator_getDefaultGenerator": generator.default,
        "_accelerator_isAllocatorInitialized": torch.cuda.is_initialized,
        "_cuda_memoryStats _accelerator_getDeviceStats": driver.memory_statistics,
        "_cuda_resetPeakMemoryStats _accelerator_resetPeakStats": driver.reset_peak,
        "_cuda_resetAccumulatedMemoryStats _accelerator_resetAccumulatedStats": driver.reset_totals,
        "_accelerator_getMemoryInfo": driver.free_and_total_memory,
        "_cuda_getMemoryFraction": driver.memory_fraction,
        "_cuda_setMemoryFraction": driver.set_memory_fraction,
        "_accelerator_getDeviceCapability": errors.refusing("listing the types that it supports"),
        "_cuda_getAllocatorBackend": answering("native"),
        "_cuda_canDeviceAccessPeer": lambda index, peer: index != peer,
        "_cuda_isCurrentStreamCapturing": answering(False),
        "_cuda_get_sync_debug_mode": answering(0),
        "_cuda_emptyCache _accelerator_emptyCache": driver.empty_cache,
        "_cuda_cudaCachingAllocator_set_allocator_settings": driver.configure_allocators,
        "_accelerator_setAllocatorSettings": driver.configure_allocators,
        "_host_emptyCache _cuda_clearCublasWorkspaces _cuda_ipc_collect _cuda_sleep": nothing,
        "_cuda_set_sync_debug_mode _accelerator_emptyHostCache": nothing,
    }
    in_python: dict[str, object] = {
        "is_available": devices.is_available,
        "device_count": devices.reported_count,
        "_lazy_init": devices.initialize,
        "_lazy_call": devices.once_initialized,
        "_is_in_bad_fork": devices.is_in_bad_fork,
        "_exchange_device _maybe_exchange_device": devices.exchange,
        "_cudart": driver.Runtime(),
        "current_stream": streams.current,
        "default_stream": streams.default,
        "set_stream": streams.make_current,
        "nccl.version": answering(driver.NCCL_VERSION),
        "nvtx.range_push nvtx.range_pop nvtx.range_start nvtx.range_end nvtx.mark": answering(0),
    }
    refused = {
        "MemPool.__new__": "pools of memory",
        "ExternalStream.__new__": "external streams",
        "_get_pynvml_handler": "NVML's readings, such as utilization and temperature",
        "_utils._get_cuda_library": "calls of CUDA's driver",
        "green_contexts.GreenContext.__new__": "green contexts",
        "list_gpu_processes": "torch.cuda.list_gpu_processes",
    }
    simulated = " ".join(in_cpp).split()
    left = [
        name
        for name, value in vars(torch._C).items()
        if _reaches_the_driver(name) and inspect.isbuiltin(value) and name not in simulated
    ]
    no_driver = "There is no driver to ask."
    return [
        Patch(
            "os.putenv os.unsetenv",
            devices.sparing_the_driver,
            "A program that sets CUDA_VISIBLE_DEVICES must not uncover a real GPU.",
        ),
        Patch(
            "torch.distributed.is_nccl_available",
            by(answering(True)),
            "Scripts choose their backend by it.",
        ),
        *(
            Patch(_within("torch._C", names), by(function), no_driver, may_be_missing=True)
            for names, function in in_cpp.items()
        ),
        *(
            Patch(_within("torch.cuda", names), by(new), no_driver)
            for names, new in in_python.items()
        ),
        Patch(
            "torch.cuda._get_device_properties",
            by(driver.properties),
            "The driver adds it.",
            may_be_missing=True,
        ),
        Patch("torch.cuda.Stream torch.Stream", by(streams.Stream), no_driver),
        Patch("torch.cuda.Event torch.Event", by(streams.Event), no_driver),
        Patch(
            "torch.accelerator.Graph.__new__",
            by(errors.refusing("torch.accelerator.Graph; use torch.cuda.CUDAGraph")),
            no_driver,
            applies=hasattr(torch.accelerator, "Graph"),
        ),
        Patch(
            "torch.Tensor.record_stream",
            by(memory.record_stream),
            "C++ does not know these streams.",
        ),
        Patch(
            "torch.version.cuda",
            lambda version: version or driver.CUDA_VERSION,
            "Libraries parse it once they have seen a GPU.",
        ),
        Patch(
            "torch.backends.cuda.is_built torch.backends.cudnn.is_available",
            by(answering(True)),
            "Scripts assert them.",
        ),
        Patch(
            "torch.backends.cudnn.version",
            by(answering(driver.CUDNN_VERSION)),
            "Scripts compare it with the version that they need.",
        ),
        *(
            Patch(f"torch.cuda.{name}", by(errors.refusing(what)), no_driver)
            for name, what in refused.items()
        ),
        Patch(
            _within("torch._C", " ".join(left)),
            lambda original: errors.refusing(_in_words(original.__name__)),
            "In a build for CUDA, they would reach the driver.",
        ),
        Patch(
            "torch._C.__getattr__",
            by(_explain_missing),
            "In a build without CUDA, they are missing, and the error should say why.",
            may_be_missing=True,
        ),
    ]


def _within(module: str, names: str) -> str:
    return " ".join(f"{module}.{name}" for name in names.split())


def _reaches_the_driver(name: str) -> bool:
    return name in _FOR_DATA_PARALLEL or (
        name.startswith(_FOR_THE_DRIVER) and name not in _HARMLESS
    )


def _in_words(name: str) -> str:
    return (
        "nn.DataParallel and torch.cuda.comm" if name in _FOR_DATA_PARALLEL else f"torch._C.{name}"
    )


def _explain_missing(name: str) -> None:
    from ..gpu import errors

    if _reaches_the_driver(name):
        raise errors.missing(_in_words(name))
    raise AttributeError(f"module 'torch._C' has no attribute {name!r}")


def _known_to_torchscript(name: str, replacement: Replacement) -> Replacement:
    """TorchScript knows PyTorch's functions by their identity."""

    def replace(original: Any) -> Any:
        new = replacement(original)
        torch.jit._builtins._register_builtin(new, f"aten::{name}")
        return new

    return replace


def _profiling_the_cpu(make: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    kwargs.pop("use_cuda", None)
    make(*args, **kwargs | {"use_device": None, "use_cpu": True})


def _only_without_gpus(method: Callable[[Any], None]) -> Callable[[Any], None]:
    return lambda self: None if torch.cuda.is_initialized() else method(self)
