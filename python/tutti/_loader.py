"""A loader whose batches are on tutti, and whose samples each machine loads for itself."""

import collections
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import keystr, tree_map_with_path
from torch.utils.data import Subset, default_collate

from . import _C, _samples
from ._errors import Error, Warning

_BATCHES_AHEAD = 2
_SEEDS = 2**62


def _source() -> _samples.Source:
    if _samples.source is None:
        raise Error("tutti: no dataset was named. Start the script with: tutti run --data package.module:function")
    return _samples.source


def data() -> Any:
    """What the function after `tutti run --data` has returned: a dataset, or a tuple, list or dict of them."""
    return _source().given


def _index_among_all(dataset: Any, index: int) -> int:
    if not -len(dataset) <= index < len(dataset):
        raise IndexError(f"index {index} is out of range for a dataset of {len(dataset)} samples")
    for own, start in zip(_source().datasets, _source().starts, strict=False):
        if own is dataset:
            return start + index % len(dataset)
    if type(dataset) is not Subset:
        raise Error("tutti: its DataLoader takes a dataset of tutti.data(), or a Subset of one.")
    return _index_among_all(dataset.dataset, int(dataset.indices[index]))


class DataLoader(torch.utils.data.DataLoader[Any]):
    """PyTorch's, for a dataset of `tutti.data()` or a `Subset` of one. Its batches are on `"tutti"` already.

    Only indices and seeds leave this process, and the batches are the same on any pool. `num_workers` and
    `pin_memory` make no difference, since each machine has its own processes for loading.
    """

    def __init__(self, dataset: Any, *args: Any, **options: Any) -> None:
        super().__init__(dataset, *args, **options)
        if self.batch_sampler is None or self.collate_fn is not default_collate or self.worker_init_fn is not None:
            raise Error(
                "tutti: other machines accept no code, so its DataLoader takes no collate_fn, worker_init_fn or "
                "batch_size=None. Have the dataset give samples of one shape."
            )
        self._example = _source().example(_index_among_all(dataset, 0)) if len(dataset) > 0 else None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if changes := _source().changes():
            warnings.warn(
                f"tutti: setting {', '.join(changes)} has no effect on its DataLoader, since each machine loads from a "
                "dataset of its own. Set it in the function that --data names.",
                Warning,
                stacklevel=2,
            )
        # PyTorch's draws this too, before its sampler draws anything. So both shuffle alike.
        seed = int(torch.empty((), dtype=torch.int64).random_(generator=self.generator).item()) % _SEEDS
        return self._batches(seed)

    def _batches(self, seed: int) -> Iterator[Any]:
        names = list(_samples.fields_of(self._example))
        coming: collections.deque[tuple[list[int], int]] = collections.deque()

        def take() -> Any:
            batch = coming.popleft()
            return tree_map_with_path(
                lambda path, like: _C.load_batch(*batch, names.index(keystr(path)), like[0]), self._example
            )

        sampler: Any = self.batch_sampler
        for indices in sampler:
            coming.append(([_index_among_all(self.dataset, int(index)) for index in indices], seed))
            seed += len(indices)
            _C.announce_batch(*coming[-1])
            if len(coming) > _BATCHES_AHEAD:
                yield take()
        while coming:
            yield take()
