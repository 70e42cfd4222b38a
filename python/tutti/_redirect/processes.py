"""Carries the redirect into the script's child processes, and stops a script that would train in several."""

import multiprocessing
import sys
from multiprocessing import spawn
from typing import Any, NoReturn

import torch

from .._errors import Error
from .patching import Function, replace


class _RedirectOnArrival:
    def __reduce__(self) -> tuple[Any, ...]:
        from . import redirect_cuda  # which imports this module

        return redirect_cuda, ()


def _preparation_data(stock: Function) -> Function:
    """A spawned child unpickles this data before it imports the script, and ignores the keys that it doesn't know."""
    return lambda name: stock(name) | {"tutti": _RedirectOnArrival()}


def _refuse_process_group(*args: Any, **kwargs: Any) -> NoReturn:
    raise Error(
        "tutti: this script starts its own process group, but tutti drives all the devices from one process. Remove:\n"
        "  - init_process_group and destroy_process_group, and collectives such as all_reduce and barrier\n"
        "  - the DistributedDataParallel or FSDP wrapper, and DistributedSampler\n"
        "  - mp.spawn, and torchrun's processes on one machine: call the training function once, as rank 0 of 1\n"
        "Then multiply the batch size by the number of processes that there were, and start it with: tutti run SCRIPT"
    )


def install() -> None:
    replace(spawn, "get_preparation_data", _preparation_data)
    # By default the fork server imports the script, which it would do before any redirect.
    multiprocessing.set_forkserver_preload(["tutti"])
    if torch.distributed.is_available():
        replace(torch.distributed, "init_process_group", lambda stock: _refuse_process_group)
        for name in ("torch.distributed.distributed_c10d", "torch.distributed.device_mesh"):
            if hasattr(sys.modules.get(name), "init_process_group"):
                vars(sys.modules[name])["init_process_group"] = _refuse_process_group
