"""Sees the batches that a program draws from its loaders and samplers."""

import itertools
import weakref
import zlib
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from ... import _frames
from .. import recording, scheduler
from . import same_data

_MOST_WRAPPERS = 4


@dataclass(frozen=True)
class Shuffle:
    """What decides the order of a shuffling `DistributedSampler`."""

    dataset: int
    seed: int


class Epoch:
    """One pass over a loader, or over a sampler that the program iterates itself."""

    def __init__(self, sampler: object) -> None:
        # A hash of all indices so far, and the size of the last batch.
        self.indices = 0
        self.batch_size = 1
        self.batches = 0
        self.steps = 0
        self.shuffle = _shuffle_of(sampler)
        self.length = _length_of(sampler)
        self.frames = _frames.here().frames


_epochs = weakref.WeakKeyDictionary[object, Epoch]()
_datasets: dict[int, int] = {}
_numbers = itertools.count()
_kept: list[object] = []
# The epoch from which the next step takes its data.
_latest: Epoch | None = None


def note_start(iterator: object) -> None:
    """A loader's iterator begins another epoch, as it does if its workers persist."""
    _epochs.pop(iterator, None)


def note_sampling(sampler: DistributedSampler[Any]) -> None:
    """The program itself, and no loader, iterates a sampler."""
    global _latest
    _latest = Epoch(sampler)


def note_indices(iterator: object, sampler: object, indices: object) -> None:
    """A loader has drawn a batch's indices, which with workers is well before the batch."""
    if iterator not in _epochs:
        _epochs[iterator] = Epoch(sampler)
    epoch = _epochs[iterator]
    epoch.indices = zlib.crc32(ascii(indices).encode(), epoch.indices)
    epoch.batch_size = len(indices) if isinstance(indices, list) else 1


def note_batch(iterator: object, batch: object) -> None:
    """A batch that is drawn without gradients is for validation."""
    global _latest
    if torch.is_grad_enabled() and (epoch := _epochs.get(iterator)):
        _latest = epoch
        epoch.batches += 1
        recording.note_batch(batch)
        same_data.note_batch(batch, epoch.indices, epoch.batch_size)
        if epoch.steps:
            rank = scheduler.current()
            most = max(rank.progress.most_batches, epoch.batches)
            rank.progress = rank.progress._replace(most_batches=most)
        # Lightning counts the batches, and never asks for the one after the last.
        if epoch.batches == epoch.length:
            note_end(iterator)


def note_end(iterator: object) -> None:
    if (epoch := _epochs.get(iterator)) and epoch.steps:
        rank = scheduler.current()
        rank.progress = rank.progress._replace(epoch_length=epoch.batches)


def take_latest() -> Epoch | None:
    """The epoch on which a step has trained. A loader's must give a new batch for each step."""
    global _latest
    epoch = _latest
    if epoch:
        epoch.steps += 1
        _latest = None if epoch.batches else epoch
    return epoch


def _length_of(sampler: Any) -> int | None:
    """Another sampler's `len` might take long, or draw random numbers."""
    plain = DistributedSampler, RandomSampler, SequentialSampler
    if type(sampler) is BatchSampler and type(sampler.sampler) in plain:
        return len(sampler)
    return None


def _shuffle_of(sampler: object) -> Shuffle | None:
    # Batch samplers wrap the sampler, and libraries wrap those.
    for _ in range(_MOST_WRAPPERS):
        if isinstance(sampler, DistributedSampler):
            # A subclass with an order of its own may well go on to the next epoch by itself.
            is_plain = type(sampler).__iter__ is DistributedSampler.__iter__
            if is_plain and sampler.shuffle:
                return Shuffle(_number_of(sampler.dataset), sampler.seed + sampler.epoch)
            break
        inner = getattr(sampler, "batch_sampler", None)
        sampler = getattr(sampler, "sampler", None) if inner is None else inner
    return None


def _number_of(dataset: object) -> int:
    """Its id may go to the next dataset, such as the next shard, once it has been dropped."""
    if id(dataset) not in _datasets:
        _datasets[id(dataset)] = next(_numbers)
        try:
            weakref.finalize(dataset, _datasets.pop, id(dataset))
        except TypeError:
            _kept.append(dataset)  # It is a list or a range.
    return _datasets[id(dataset)]
