"""What a script's names for its GPUs mean: `"cuda"`, `"cuda:1"`, `1`, and the `torch.device` of each.

`torch.device("cuda:1")` stays what it is, so it keeps its index and its type. It is translated where it is used.
"""

import threading
from functools import lru_cache
from numbers import Integral
from typing import Any

import torch

from .. import _C

TUTTI = torch.device("tutti", 0)
_NAMES = (torch.device, str, int, Integral)


class _Selection(threading.local):
    index = 0


selected = _Selection()  # by `torch.cuda.set_device`; it only decides where a bare "cuda" pins a module
_last_pool_size = 1


def pool_size() -> int:
    global _last_pool_size
    if not _C.in_bad_fork():  # a DataLoader's worker may ask, though it cannot reach the pool
        _last_pool_size = len(_C.device_names())
    return _last_pool_size


@lru_cache(typed=True)
def _parse_is_gpu(name: Any) -> bool:
    # PyTorch reads an integer as an index of its accelerator, which is tutti.
    return torch.device(name).type in ("cuda", "tutti")


def _is_gpu(name: Any) -> bool:
    return _parse_is_gpu(name)


# `torch.compiler.assume_constant_result`, without importing Dynamo, which would otherwise warn of the cache.
vars(_is_gpu)["_dynamo_marked_constant"] = True


def is_gpu(value: Any) -> bool:
    return isinstance(value, _NAMES) and type(value) is not bool and _is_gpu(value)


def translate(value: Any) -> Any:
    """tutti for any name of a GPU. Anything else, a dtype or None for instance, is returned as it is."""
    return TUTTI if is_gpu(value) else value


def translate_type(device_type: Any) -> Any:
    """The same for a `device_type` argument, which must remain a string."""
    return "tutti" if isinstance(device_type, str) and device_type.partition(":")[0] == "cuda" else device_type


def index_of(device: Any) -> int:
    """The index that `torch.cuda` would read from a device argument."""
    if device is None:
        return selected.index
    if not is_gpu(device):
        raise ValueError(f"Expected a cuda device, but got: {device}")
    index: int | None = torch.device(device).index
    return selected.index if index is None else index
