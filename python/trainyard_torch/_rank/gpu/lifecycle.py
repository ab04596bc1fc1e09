"""Gives a process its simulated GPUs."""

import contextlib

import torch

from ..patches import gpu_internals as internals
from ..patches import gpu_kernels
from . import devices, memory


def install(is_dry: bool) -> None:
    """This comes before the patches, and may come before the ranks' fork."""
    devices.hide_real_gpus()
    internals.unlink_cuda()
    start_autograd()
    # The caller may have used a real GPU.
    internals.set_cuda_initialized(False)
    internals.register_backend()
    gpu_kernels.register(is_dry)
    torch.serialization.register_package(0, memory.tag_for_the_caller, lambda *_: None)
    # The compiler would take minutes to build kernels that are not those of the real run.
    torch.compiler.set_stance("force_eager")


def start_autograd() -> None:
    """Has autograd count the devices now, while there are none.

    It would start a thread for each, which can abort. Even without simulated GPUs, in a build for
    CUDA the first fake tensor, as `torch.compile` and DTensor make them, leaves eight fake devices.
    """
    with contextlib.suppress(RuntimeError):  # The program's own backward pass will say why.
        torch.zeros((), requires_grad=True).backward()
