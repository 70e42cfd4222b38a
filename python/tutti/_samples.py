"""This machine's side of `tutti run --data`: its datasets, and the processes that load their samples."""

import bisect
import collections
import hashlib
import itertools
import multiprocessing
import os
import pkgutil
import random
import signal
import sys
import threading
from collections.abc import Mapping, Sized
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

import torch
from torch.utils._pytree import keystr, tree_leaves_with_path
from torch.utils.data import ConcatDataset, IterableDataset, default_collate

from . import _C
from ._errors import Error

_KEPT_BATCHES = 8
"""Of those that were loaded ahead and then not needed, or not with all their fields."""

source: "Source | None" = None


def fields_of(batch: Any) -> dict[str, Any]:
    """In the order of their names, since two samples may list the same keys in different orders."""
    return dict(sorted((keystr(path), field) for path, field in tree_leaves_with_path(batch)))


def _start_loading() -> None:
    """A loading process ends with its parent, however that ends."""

    def follow_parent() -> None:
        parent: Any = multiprocessing.parent_process()
        parent.join()
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)
    threading.Thread(target=follow_parent, daemon=True).start()


def _collate(indices: list[int], seed: int) -> Any:
    assert source is not None
    samples = []
    for own_seed, index in enumerate(indices, start=seed):
        torch.default_generator.manual_seed(own_seed)
        random.seed(own_seed)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(own_seed % 2**32)
        try:
            samples.append(source.joined[index])
        except Exception as error:
            raise RuntimeError(f"{source.describe(index)} raised {type(error).__name__}: {error}") from None
    try:
        return default_collate(samples)
    except RuntimeError as error:
        raise RuntimeError(f"{', '.join(map(source.describe, indices))} are not of one shape: {error}") from None


def _load_chunk(indices: list[int], seed: int) -> dict[str, Any]:
    return fields_of(_collate(indices, seed))


class Source:
    """The datasets that a function returns. Their samples are numbered one dataset after another."""

    def __init__(self, name: str) -> None:
        self.name, self.given = name, pkgutil.resolve_name(name)()
        several = self.given.values() if isinstance(self.given, Mapping) else self.given
        self.datasets = list(several) if isinstance(self.given, Mapping | tuple | list) else [self.given]
        for each in self.datasets:
            if isinstance(each, IterableDataset) or not (isinstance(each, Sized) and hasattr(each, "__getitem__")):
                raise TypeError(f"it gave {type(each).__name__}, which is no dataset with a length and indices")
        self.joined: ConcatDataset[Any] = ConcatDataset(self.datasets)
        self.starts = [0, *self.joined.cumulative_sizes]
        self.attributes = [dict(getattr(each, "__dict__", {})) for each in self.datasets]
        self.lock, self.recent_rows = threading.Lock(), collections.deque([1], _KEPT_BATCHES)
        self.loaded: collections.OrderedDict[tuple[int, int], tuple[Future[Any], int, set[int]]]
        """By index and seed: a sample's chunk, its row there, and the fields that have been taken."""
        self.loaded = collections.OrderedDict()

    def start(self, processes: int) -> str:
        """Forks them all at once, while this process has no other threads. Returns what must be alike everywhere."""
        self.processes = processes
        self.pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start_loading)
        digest = hashlib.sha256(repr(self.starts).encode())
        self.names: dict[int, list[str]] = {}
        for first, end in itertools.pairwise(self.starts):
            for index in (first, (first + end) // 2, end - 1) if end > first else ():
                fields = fields_of(self.example(index))
                self.names.setdefault(first, list(fields))
                for field in fields.values():
                    if not isinstance(field, torch.Tensor):
                        raise TypeError(
                            f"a sample has {type(field).__name__}, and only tensors and numbers can be loaded"
                        )
                    digest.update(repr((field.dtype, field.shape)).encode())
                    # Two processors may round an augmentation differently.
                    if not field.is_floating_point():
                        digest.update(repr(field.tolist()).encode())
                    else:
                        digest.update(f"{field.double().abs().mean().item():.3g}".encode())
        return f"the dataset {self.name} with {len(self.joined):,} samples and the digest {digest.hexdigest()[:8]}"

    def changes(self) -> list[str]:
        """The attributes that the script has set, which the loading processes do not see."""
        return [
            f"{type(each).__name__}.{name}"
            for each, before in zip(self.datasets, self.attributes, strict=True)
            for name, value in before.items()
            if vars(each).get(name) is not value
        ]

    def place_of(self, index: int) -> int:
        return bisect.bisect_right(self.starts, index) - 1

    def describe(self, index: int) -> str:
        place = self.place_of(index)
        return f"sample {index - self.starts[place]} of {type(self.datasets[place]).__name__}"

    def example(self, index: int) -> Any:
        """A batch of one."""
        return self.pool.submit(_collate, [index], 0).result()

    def prepare(self, indices: list[int], seed: int) -> list[tuple[Future[Any], int, set[int]]]:
        keys = [(index, own_seed) for own_seed, index in enumerate(indices, start=seed)]
        size = -(-len(keys) // self.processes)
        with self.lock:
            for is_there, group in itertools.groupby(keys, self.loaded.__contains__):
                missing = [] if is_there else list(group)
                for chunk in (missing[first : first + size] for first in range(0, len(missing), size)):
                    future = self.pool.submit(_load_chunk, [index for index, _ in chunk], chunk[0][1])
                    self.loaded.update({key: (future, row, set()) for row, key in enumerate(chunk)})
            found = [self.loaded[key] for key in keys]
            self.recent_rows.append(len(keys))
            while len(self.loaded) > _KEPT_BATCHES * max(self.recent_rows):
                self.loaded.popitem(last=False)
        return found

    def load(self, indices: list[int], seed: int, field: int, rows: torch.Tensor) -> None:
        for place, (future, row, taken) in enumerate(self.prepare(indices, seed)):
            fields, names = future.result(), self.names[self.starts[self.place_of(indices[place])]]
            if list(fields) != names:
                raise Error(
                    f"{self.describe(indices[place])} has {list(fields)}, where its dataset's first has {names}."
                )
            found = fields[names[field]][row]
            if (found.shape, found.dtype) != (rows.shape[1:], rows.dtype):
                raise Error(
                    f"{self.describe(indices[place])} has {found.dtype} of shape {list(found.shape)}, where its "
                    f"dataset's first has {rows.dtype} of shape {list(rows.shape[1:])}. "
                    "Pad or crop all samples to one shape."
                )
            rows[place] = found
            with self.lock:
                taken.add(field)
                if len(taken) == len(fields):
                    self.loaded.pop((indices[place], seed + place), None)


def use(name: str, processes: int, *, is_worker: bool) -> None:
    """A worker keeps what went wrong for rank 0 to tell."""
    global source
    sys.path.append(os.getcwd())
    try:
        source = Source(name)
        identity = source.start(processes)
    except Exception as error:
        problem = f"--data {name} failed with {type(error).__name__}: {error}"
        if not is_worker:
            raise Error(f"tutti: {problem}") from None
        _C.use_dataset(f"no dataset, since {problem}", lambda *_: None, lambda *_: None)
    else:
        _C.use_dataset(identity, source.load, source.prepare)
