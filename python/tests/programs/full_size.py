"""A transformer of any size, in the layouts of large jobs."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

WORDS = 1024


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.heads = nn.Linear(width, 3 * width)
        self.feed = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, stream: Tensor) -> Tensor:
        heads = self.heads(self.norm(stream)).unflatten(-1, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads.unbind(), is_causal=True)
        return stream + self.feed(attended.transpose(1, 2).flatten(2))


def transformer(width: int, layers: int) -> Any:
    torch.manual_seed(0)
    inner = [Layer(width) for _ in range(layers)]
    return nn.Sequential(nn.Embedding(WORDS, width), *inner, nn.Linear(width, WORDS))


def loss_of(model: Any, length: int) -> Tensor:
    device = next(model.parameters()).device
    tokens = torch.randint(WORDS, (2, length)).to(device)
    return functional.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten())


def train(layout: str, width: int, layers: int = 2, length: int = 128, steps: int = 3) -> Any:
    """The model is built on the CPU, as most scripts do. It gives its model and its optimizer."""
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    model = transformer(width, layers)
    if layout == "ddp":
        model = DistributedDataParallel(model.cuda())
    else:
        for module in (*model[1:-1], model):
            fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model, length).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model, optimizer


def job(*args: Any, **kwargs: Any) -> None:
    train(*args, **kwargs)
