"""The check `same-order`: a shuffling `DistributedSampler` must give each epoch another order."""

import weakref
from typing import NamedTuple

from torch.optim import Optimizer

from .. import node
from .loaders import Epoch, Shuffle


class _History(NamedTuple):
    """The epochs of one optimizer. Another model may well be trained on the same ones."""

    # The id of the optimizer's state.
    state: int
    # The latest epoch with each order.
    epochs: dict[Shuffle, Epoch]


_histories = weakref.WeakKeyDictionary[Optimizer, _History]()
# The present epoch, and the earlier one whose order it has.
_repeat: tuple[Epoch, Epoch] | None = None


def note_step(optimizer: Optimizer, epoch: Epoch | None) -> None:
    global _repeat
    if not epoch or not epoch.shuffle or epoch.steps > 1:
        return
    finish()
    # `load_state_dict` replaces the state, and a program that goes back repeats its epochs.
    if optimizer not in _histories or _histories[optimizer].state != id(optimizer.state):
        _histories[optimizer] = _History(id(optimizer.state), {})
    epochs = _histories[optimizer].epochs
    if epochs:
        node.checked.add("same-order")
    if earlier := epochs.get(epoch.shuffle):
        _repeat = epoch, earlier
    epochs[epoch.shuffle] = epoch


def finish() -> None:
    """An epoch has ended. One that went further than the earlier one has followed a warm-up."""
    global _repeat
    if _repeat:
        epoch, earlier = _repeat
        _repeat = None
        if earlier.steps >= max(epoch.steps, 2):
            node.fail_check(
                "same-order",
                "has trained a second epoch on the same batches in the same order",
                epoch.frames,
                "A DistributedSampler shuffles by its epoch. Call sampler.set_epoch(epoch) before "
                "each epoch.",
            )
