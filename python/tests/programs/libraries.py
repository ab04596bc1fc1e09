"""Libraries that keep the state of a distributed run in globals."""

import os
from typing import Any

import lightning
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from .common import WIDTH, join, network, parameters, sgd


def _rows() -> Any:
    return DataLoader(torch.randn(32, WIDTH, generator=torch.Generator().manual_seed(2)), 4)


def accelerate() -> object:
    join()
    accelerator, model = Accelerator(cpu=True), network()
    model, optimizer, loader = accelerator.prepare(model, sgd(model), _rows())
    for batch in loader:
        optimizer.zero_grad()
        accelerator.backward((model(batch) - batch).square().mean())
        optimizer.step()
    return accelerator.gather(torch.tensor([accelerator.process_index])), parameters(model)


def hugging_face_trainer() -> object:
    join()
    torch.manual_seed(3)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2))
    texts = [{"input_ids": text, "labels": text} for text in torch.randint(20, (24, 6))]
    arguments = TrainingArguments(
        os.environ["TRAINYARD_DIR"],
        use_cpu=True,
        ddp_backend="gloo",
        optim="sgd",
        learning_rate=0.1,
        per_device_train_batch_size=2,
        max_steps=3,
        save_steps=2,
        report_to=[],
        disable_tqdm=True,
    )
    Trainer(model, arguments, train_dataset=texts).train()
    return arguments.process_index, parameters(model)


class _Autoencoder(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = network()

    def training_step(self, batch: Any) -> Any:
        loss = (self.layers(batch) - batch).square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self) -> Any:
        return sgd(self)


def lightning_trainer() -> object:
    _, size = join()
    model = _Autoencoder()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=size,
        strategy="ddp",
        max_epochs=2,
        logger=False,
        enable_progress_bar=False,
        default_root_dir=os.environ["TRAINYARD_DIR"],
    )
    trainer.fit(model, _rows())
    return trainer.global_rank, trainer.callback_metrics["loss"], parameters(model)
