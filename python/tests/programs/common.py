import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

WIDTH = 16

_device = torch.device("cpu")


def device() -> Any:
    """Where the programs compute."""
    return _device


def on_gpu(program: Callable[[], object]) -> Any:
    """Runs a program on the rank's GPU and on NCCL, in place of the CPU and gloo."""
    global _device
    _device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(_device)
    return program()


def join(backend: str | None = None) -> tuple[int, int]:
    backend = backend or ("nccl" if device().type == "cuda" else "gloo")
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(backend, os.environ.get("INIT_METHOD"), rank=rank, world_size=size)
    return rank, size


def join_nccl(binds_device: bool = False, backend: str = "nccl") -> tuple[int, int]:
    """Where there are GPUs, new tensors are on the rank's own from here on."""
    device = None
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        torch.set_default_device(device)
    dist.init_process_group(backend, device_id=device if binds_device else None)
    return dist.get_rank(), dist.get_world_size()


def own(*shape: int, dtype: Any = torch.float32) -> Tensor:
    """Values that differ from rank to rank, and from run to run do not."""
    generator = torch.Generator().manual_seed(int(os.environ["RANK"]) + 100 * sum(shape))
    return (3 * torch.rand(shape, generator=generator) + 1).to(device(), dtype)


def network(blocks: int = 3) -> Any:
    torch.manual_seed(1)
    return nn.Sequential(
        *(
            nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.Tanh(), nn.Linear(2 * WIDTH, WIDTH))
            for _ in range(blocks)
        )
    ).to(device())


def train(model: Callable[[Tensor], Tensor], optimizer: Any, seed: int, steps: int = 3) -> None:
    generator = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        optimizer.zero_grad()
        inputs, targets = torch.randn(2, 8, WIDTH, generator=generator).to(device())
        (model(inputs) - targets).square().mean().backward()
        optimizer.step()


def sgd(model: Any) -> Any:
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def parameters(model: Any) -> list[Tensor]:
    tensors = [parameter.detach() for parameter in model.parameters()]
    return [each.full_tensor() if hasattr(each, "full_tensor") else each for each in tensors]


def programs_of(module: Any) -> list[Callable[[], object]]:
    """The public functions that a module defines."""
    return [
        function
        for name, function in vars(module).items()
        if getattr(function, "__module__", "") == module.__name__ and not name.startswith("_")
    ]
