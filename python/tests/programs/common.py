import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

WIDTH = 16


def join(backend: str = "gloo") -> tuple[int, int]:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(backend, os.environ.get("INIT_METHOD"), rank=rank, world_size=size)
    return rank, size


def own(*shape: int, dtype: Any = torch.float32) -> Tensor:
    """Values that differ from rank to rank, and from run to run do not."""
    generator = torch.Generator().manual_seed(int(os.environ["RANK"]) + 100 * sum(shape))
    return (3 * torch.rand(shape, generator=generator) + 1).to(dtype)


def network(blocks: int = 3) -> Any:
    torch.manual_seed(1)
    return nn.Sequential(
        *(
            nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.Tanh(), nn.Linear(2 * WIDTH, WIDTH))
            for _ in range(blocks)
        )
    )


def train(model: Callable[[Tensor], Tensor], optimizer: Any, seed: int, steps: int = 3) -> None:
    generator = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        optimizer.zero_grad()
        inputs, targets = torch.randn(2, 8, WIDTH, generator=generator)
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
