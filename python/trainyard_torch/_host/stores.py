"""The contents of the stores that the ranks of one job share."""

import collections
from typing import Any

import torch.distributed as dist

from .._native import Signal
from .._protocol import StoreRequest


class Stores:
    def __init__(self) -> None:
        self._stores: dict[str, Any] = collections.defaultdict(dist.HashStore)
        self._waiting: dict[str, dict[str, list[Signal]]] = collections.defaultdict(dict)

    def serve(self, request: StoreRequest) -> object:
        """The answer, or an exception for the rank to raise. A read that would block gives None."""
        name, method, arguments = request
        store, waiting = self._stores[name], self._waiting[name]
        try:
            if method in ("get", "queue_pop") and not store.check(list(arguments)):
                return None
            answer = getattr(store, method)(*arguments)
        except (TypeError, ValueError, IndexError, AttributeError) as error:
            return error
        except RuntimeError as error:
            return RuntimeError(str(error))
        for key in [key for key in waiting if store.check([key])]:
            for signal in waiting.pop(key):
                signal.fire()
        return answer

    def signal_for(self, name: str, key: str) -> Signal:
        """A signal that fires once the key is there."""
        signal = Signal()
        if self._stores[name].check([key]):
            signal.fire()
        else:
            self._waiting[name].setdefault(key, []).append(signal)
        return signal
