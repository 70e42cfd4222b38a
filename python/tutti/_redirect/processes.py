"""Carries the redirect into the script's child processes, and starts one where it would start one for each rank."""

import inspect
import multiprocessing
from multiprocessing import spawn
from typing import Any

import torch

from .patching import Function, replace

_SIZE_NAMES = ("world_size", "nprocs", "ngpus", "ngpus_per_node", "n_gpus", "num_gpus")


class _RedirectOnArrival:
    def __reduce__(self) -> tuple[Any, ...]:
        from . import redirect_cuda  # which imports this module

        return redirect_cuda, ()


def _preparation_data(stock: Function) -> Function:
    """A spawned child unpickles this data before it imports the script, and ignores the keys that it doesn't know."""
    return lambda name: stock(name) | {"tutti": _RedirectOnArrival()}


def _uses_process_group(function: Any) -> bool:
    """By what its module has imported."""
    signs = (torch.distributed, torch.distributed.init_process_group, torch.nn.parallel.DistributedDataParallel)
    return any(value is sign for value in getattr(function, "__globals__", {}).values() for sign in signs)


def _spawn(stock: Function) -> Function:
    """Ranks that this cannot tell from other workers are all started, and all but the first leave when they join."""

    def start(fn: Any, args: Any = (), nprocs: int = 1, *rest: Any, **kwargs: Any) -> Any:
        names = list(inspect.signature(fn).parameters)[1:] if _uses_process_group(fn) else []
        sizes = [
            i for i, (name, arg) in enumerate(zip(names, args, strict=False)) if name in _SIZE_NAMES and arg == nprocs
        ]
        if sizes:
            args, nprocs = tuple(1 if i in sizes else arg for i, arg in enumerate(args)), 1
        return stock(fn, args, nprocs, *rest, **kwargs)

    return start


def install() -> None:
    replace(spawn, "get_preparation_data", _preparation_data)
    # By default the fork server imports the script, which it would do before any redirect.
    multiprocessing.set_forkserver_preload(["tutti"])
    if torch.distributed.is_available():
        for name in ("spawn", "start_processes"):
            replace(torch.multiprocessing, name, _spawn)
