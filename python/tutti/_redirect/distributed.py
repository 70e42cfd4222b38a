"""A script that was written for one process on each GPU runs once, as rank 0 of 1, on the whole pool."""

import inspect
import multiprocessing
import os
import sys
import warnings
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import HashStore
from torch.utils.data import DistributedSampler

import tutti

from .._errors import Error
from . import wrappers
from .callers import Caller, asks_for_caller, caller
from .devices import translate_type
from .one_rank import OneRank
from .patching import Function, replace

_VARIABLES = {
    **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK"), "0"),
    **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), "1"),
}
_has_started = False


def _variable(stock: Function) -> Function:
    """Answers `os.environ["RANK"]` where that would raise. Code that asks with `get` or `in` can do without."""

    @asks_for_caller
    def read(self: Any, key: str) -> Any:
        try:
            return stock(self, key)
        except KeyError:
            # Those two come by way of the standard library's `Mapping`.
            is_subscript = key in _VARIABLES and sys._getframe(1).f_globals.get("__name__") != "collections.abc"
            if not is_subscript or caller() is not Caller.SCRIPT:
                raise
        return _VARIABLES[key]

    return read


def notice(believed_size: int = 1) -> None:
    message = (
        "tutti: this script was written for several processes, and runs as rank 0 of 1 on the whole pool. "
        "The global batch is now what one process loads: to keep it, multiply the batch size by the number of "
        "processes that there were."
    )
    if believed_size > 1:
        message += (
            f" The script has a world size of {believed_size} in a variable of its own. Whatever it divides or slices "
            "by that is wrong: take it from torch.distributed.get_world_size()."
        )
    warnings.warn(message, tutti.Warning, stacklevel=3)


def _number(given: int, variable: str) -> int:
    return given if given >= 0 else int(os.environ.get(variable, _VARIABLES[variable]))


def _leave() -> None:
    """The script's `finally` blocks would take down a group that it never had, so they don't run."""
    if multiprocessing.parent_process() is None:
        raise Error(
            "tutti: one process drives all the devices, as rank 0. Start the script once, with: tutti run SCRIPT"
        )
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def _sampler(stock: Function) -> Function:
    def init(self: Any, dataset: Any, num_replicas: Any = None, rank: Any = None, *args: Any, **kwargs: Any) -> None:
        stock(self, dataset, 1, 0, *args, **kwargs)

    return init


def _init_process_group(stock: Function) -> Function:
    signature = inspect.signature(stock)

    def init_process_group(*args: Any, **kwargs: Any) -> None:
        global _has_started
        given = signature.bind(*args, **kwargs).arguments
        if _number(given.get("rank", -1), "RANK") > 0:
            _leave()
        if not _has_started:
            notice(_number(given.get("world_size", -1), "WORLD_SIZE"))
            dist.Backend.register_backend("tutti", OneRank, devices=["cpu", "tutti"])
            # Without a group, a sampler with a number of replicas is the script's own way to divide its data.
            replace(DistributedSampler, "__init__", _sampler)
            wrappers.replace_ddp()
            _has_started = True
        os.environ.update(_VARIABLES)
        stock("tutti", store=HashStore(), rank=0, world_size=1)

    return init_process_group


def _new_group(stock: Function) -> Function:
    return lambda ranks=None, *args, **kwargs: stock(ranks)


def _mesh(stock: Function) -> Function:
    return lambda self, device_type, *args, **kwargs: stock(self, translate_type(device_type), *args, **kwargs)


def install() -> None:
    if dist.is_initialized():  # the program has real ranks, and keeps them
        return
    replace(type(os.environ), "__getitem__", _variable)
    for name, make in (("init_process_group", _init_process_group), ("new_group", _new_group)):
        replace(dist, name, make)
        for home in (dist.distributed_c10d, dist.device_mesh):
            vars(home)[name] = getattr(dist, name)
    replace(dist.device_mesh.DeviceMesh, "__init__", _mesh)
    wrappers.install()
