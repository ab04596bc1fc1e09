"""The patches for kernels and libraries that need a real GPU. They apply only with `fake_cuda`."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch.nn.attention.flex_attention as flex_module

# If this is first imported in a rank, it sees a GPU and warns that Triton is missing.
import torch.utils.flop_counter  # noqa: F401
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.utils._triton import has_triton_package

from ..patching import Patch, by

# In a function of FlexAttention's, `bias[index]` would otherwise read the index as a number.
indexing_under_vmap = TransformGetItemToIndex

# This is a kernel, so a CUDA graph may hold it, and each replay checks again.
assert_on_gpu = torch._assert_async


def for_all_scores(score_mod: Callable[..., Any]) -> Callable[..., Any]:
    return flex_module._vmap_for_bhqkv(score_mod, prefix=(0,))


def for_all_places(mask_mod: Callable[..., Any]) -> Callable[..., Any]:
    return flex_module._vmap_for_bhqkv(mask_mod, prefix=())


def finder_of_packages(of_libraries: dict[str, list[Patch]]) -> Any:
    from ..stand_ins import importing

    # PyTorch remembers this answer, and so never takes the stand-in for the real Triton.
    return importing.Finder(of_libraries, serves_triton=not has_triton_package())


def table(for_libraries: dict[str, list[Patch]]) -> list[Patch]:
    from ..stand_ins import flex, graphs, varlen

    of_libraries = _of_libraries() | for_libraries
    finder = finder_of_packages(of_libraries)
    no_driver = "There is no driver to record a graph."
    return [
        Patch(
            "torch.nn.attention.flex_attention.flex_attention_hop",
            by(flex.flex_attention),
            "Its kernel is compiled, and without the compiler it has no backward pass.",
        ),
        Patch(
            "torch.nn.attention.flex_attention._FLEX_ATTENTION_DISABLE_COMPILE_DEBUG",
            by(True),
            "It would warn that it is not compiled, and then compile.",
        ),
        Patch(
            "torch.nn.attention._registry._FLASH_ATTENTION_IMPLS",
            lambda versions: dict.fromkeys(versions, varlen.Activation),
            "FlashAttention 3 and 4 are packages of CUDA's kernels, for the same formula.",
        ),
        Patch(
            "torch._C._construct_storage_from_data_pointer",
            _without_memory,
            "torchtitan's recomputation makes tensors without memory with it.",
        ),
        Patch("torch.cuda.graphs.CUDAGraph", by(graphs.CUDAGraph), no_driver),
        Patch("torch.cuda.graphs.graph", by(graphs.Capturing), no_driver),
        Patch("torch.cuda.graphs.graph_pool_handle", by(graphs.graph_pool_handle), no_driver),
        Patch("torch.cuda.graphs.is_current_stream_capturing", by(graphs.is_capturing), no_driver),
        Patch(
            "sys.meta_path",
            lambda finders: [finder, *finders],
            "A machine without a GPU seldom has flash_attn or Triton.",
        ),
        # The finder does not see what the caller has imported already.
        *(patch for name in of_libraries if name in sys.modules for patch in of_libraries[name]),
        *_of_real_flash_attn(),
    ]


def _without_memory(construct: Callable[..., Any]) -> Callable[..., Any]:
    from ..gpu import devices, errors

    def make(address: int, device: Any, size: int) -> Any:
        if address and devices.is_gpu(device):
            raise errors.unsupported("making a storage from an address")
        return construct(address, devices.to_backend(device), size)

    return make


def _of_libraries() -> dict[str, list[Patch]]:
    """The patches for modules that may not be installed, and that most programs never import."""
    from ..gpu.errors import refusing
    from ..stand_ins import deepspeed, triton, varlen

    builder = "deepspeed.ops.op_builder.builder"
    accelerator = "deepspeed.accelerator.cuda_accelerator"
    launching = functools.partial(
        Patch, replacement=by(triton.refuse_launch), reason="It would ask the driver."
    )
    return {
        "torch.nn.attention.varlen": [
            Patch(
                "torch.nn.attention.varlen.varlen_attn",
                varlen.on_flash_attn,
                "The CPU has no kernel for it.",
            )
        ],
        "torch.utils.cpp_extension": [
            Patch(
                "torch.utils.cpp_extension._join_cuda_home",
                by(refusing("building extensions for CUDA")),
                "There may be no compiler, and the kernels would read made-up addresses.",
            )
        ],
        "triton.runtime.jit": [launching("triton.runtime.jit:JITFunction.run")],
        "triton.runtime.autotuner": [launching("triton.runtime.autotuner:Autotuner.run")],
        "transformers.utils.import_utils": [
            Patch(
                "transformers.utils.import_utils.is_triton_available",
                by(lambda min_version=None: False),
                "TRL then computes its loss in PyTorch, for which it has no flag.",
            )
        ],
        builder: [
            Patch(f"{builder}.OpBuilder.load", deepspeed.loading, "It would compile for CUDA."),
            Patch(
                f"{builder}.installed_cuda_version",
                by(deepspeed.cuda_version),
                "It would run CUDA's compiler, when DeepSpeed is imported.",
            ),
        ],
        accelerator: [
            Patch(
                f"{accelerator}.CUDA_Accelerator._init_pynvml",
                by(lambda accelerator: None),
                "NVML would find a real GPU.",
                may_be_missing=True,
            )
        ],
    }


def _of_real_flash_attn() -> list[Patch]:
    from ..stand_ins import flash_attn

    interface = "flash_attn.flash_attn_interface"
    real = getattr(sys.modules.get(interface), "__dict__", {})
    return [
        Patch(f"{interface}.{name}", by(function), "It would read made-up addresses.")
        for name, function in vars(flash_attn).items()
        if name.startswith("flash_attn_") and name in real
    ]
