"""The check `same-data`: ranks that average their gradients must train on different batches."""

from ... import _checks
from ... import _words as words
from ..._observations import Batches

# Such ranks keep in step, so older stretches have nothing left to be compared with.
_KEPT_STRETCHES = 64


class SameData:
    def __init__(self, checked: set[str]) -> None:
        self._checked = checked
        # The ranks that have trained on each stretch, by its number and its digest.
        self._ranks: dict[int, dict[int, list[int]]] = {}

    def note(self, rank: int, batches: Batches) -> None:
        if any(len(members) > 1 for members in batches.data_parallel):
            self._checked.add("same-data")
        self._ranks.pop(batches.number - _KEPT_STRETCHES, None)
        alike = self._ranks.setdefault(batches.number, {}).setdefault(batches.digest, [])
        for other in alike:
            is_data_parallel = any(other in members for members in batches.data_parallel)
            if is_data_parallel and not any(other in each for each in batches.model_parallel):
                raise _checks.failure(
                    "same-data",
                    f"ranks {min(rank, other)} and {max(rank, other)} average their gradients, but "
                    f"have trained on the same batches, {batches.length} in a row"
                    f"{words.indented_place(batches.frames)}\n"
                    "Give the loader a DistributedSampler with the rank and the size of the "
                    "data-parallel group. An IterableDataset must shard itself by that rank.",
                )
        alike.append(rank)
