"""Libraries that keep the state of a distributed run in globals.

Each driver leaves the choice of a device to its library, and asserts that this takes a GPU if the
node has one. Without one, it is the reference for the values.
"""

import os
from typing import Any

import lightning
import torch
import torch.distributed as dist
from accelerate import Accelerator
from lightning.pytorch.strategies import FSDPStrategy
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from .common import WIDTH, join, network, parameters, sgd


def _rows() -> Any:
    return DataLoader(torch.randn(32, WIDTH, generator=torch.Generator().manual_seed(2)), 4)


def _join_without_gpus() -> None:
    """With GPUs the library makes the group. The reference has no address for it to use."""
    if not torch.cuda.is_available():
        join()


def _assert_on_own_gpu(*tensors: Any) -> None:
    if torch.cuda.is_available():
        assert dist.get_backend() == "nccl"
        for tensor in tensors:
            assert tensor.device == torch.device("cuda", int(os.environ["LOCAL_RANK"]))


def _on_cpu(tensors: Any) -> list[Any]:
    return [tensor.detach().cpu() for tensor in tensors]


def accelerate() -> object:
    _join_without_gpus()
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    model = network()
    model, optimizer, loader = accelerator.prepare(model, sgd(model), _rows())
    assert isinstance(model, DistributedDataParallel)
    for batch in loader:
        _assert_on_own_gpu(batch, *model.parameters())
        optimizer.zero_grad()
        accelerator.backward((model(batch) - batch).square().mean())
        optimizer.step()
    ranks = accelerator.gather(torch.tensor([accelerator.process_index], device=accelerator.device))
    return _on_cpu([ranks, *parameters(model)])


def hugging_face_trainer(is_sharded: bool = False) -> object:
    _join_without_gpus()
    has_gpus = torch.cuda.is_available()
    torch.manual_seed(3)
    # A GPU's generator would drop other elements than the CPU's.
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2, **no_dropout))
    texts = [{"input_ids": text, "labels": text} for text in torch.randint(20, (24, 6))]
    arguments = TrainingArguments(
        os.environ["TRAINYARD_DIR"],
        use_cpu=not has_gpus,
        ddp_backend=None if has_gpus else "gloo",
        fsdp=is_sharded or None,
        optim="sgd",
        learning_rate=0.1,
        per_device_train_batch_size=2,
        max_steps=3,
        save_steps=2,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=texts)
    trainer.train()
    assert isinstance(trainer.model_wrapped, FSDPModule if is_sharded else DistributedDataParallel)
    _assert_on_own_gpu(*model.parameters())
    return _on_cpu([torch.tensor(arguments.process_index), *parameters(model)])


class _Autoencoder(lightning.LightningModule):
    def __init__(self, wrapper: type) -> None:
        super().__init__()
        self.wrapper = wrapper
        self.layers = network()

    def training_step(self, batch: Any) -> Any:
        assert isinstance(self.trainer.strategy.model, self.wrapper)
        _assert_on_own_gpu(batch, *self.parameters())
        loss = (self.layers(batch) - batch).square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self) -> Any:
        return sgd(self)


def lightning_trainer(is_sharded: bool = False) -> object:
    _join_without_gpus()
    folder = os.environ["TRAINYARD_DIR"]
    trainer = lightning.Trainer(
        devices=int(os.environ["WORLD_SIZE"]),
        strategy=FSDPStrategy(auto_wrap_policy={torch.nn.Linear}) if is_sharded else "ddp",
        max_epochs=2,
        logger=False,
        enable_progress_bar=False,
        default_root_dir=folder,
    )
    wrapper = FullyShardedDataParallel if is_sharded else DistributedDataParallel
    trainer.fit(_Autoencoder(wrapper), _rows())
    trainer.save_checkpoint(f"{folder}/last.ckpt")
    weights = torch.load(f"{folder}/last.ckpt", "cpu")["state_dict"].values()
    return _on_cpu([torch.tensor(trainer.global_rank), trainer.callback_metrics["loss"], *weights])
