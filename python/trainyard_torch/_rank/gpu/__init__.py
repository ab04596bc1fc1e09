"""The simulated GPU.

To C++ it is a PrivateUse1 backend that is registered from Python. Its tensors are plain ones, so it
holds in threads, in backward passes and under DTensor. A storage on it has a made-up address and
owns a storage on the host, on which the CPU's kernels compute. Python code sees it as `cuda:N`.

`patches/gpu.py` and `patches/gpu_kernels.py` have the tables that put these modules to work.
"""

from .devices import physical, to_cuda
from .memory import holds, host_address, host_view
from .ownership import bind

__all__ = ["bind", "holds", "host_address", "host_view", "physical", "to_cuda"]
