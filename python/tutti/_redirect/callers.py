"""Tells who is asking about CUDA, because one answer does not suit everyone.

| Caller    | Sees                                          | Since                                                   |
|-----------|-----------------------------------------------|---------------------------------------------------------|
| `SCRIPT`  | a GPU per device, and tensors that are on one | its checks guard `.cuda()` calls and assertions         |
| `LIBRARY` | one GPU, and tensors that are not on it       | it starts processes on more, and CUDA kernels on them   |
| `PYTORCH` | the machine as it is                          | it knows tutti, and goes on to call the driver directly |
"""

import enum
import sys
from collections.abc import Callable
from functools import cache
from pathlib import PurePath
from typing import Any, TypeVar

import torch

_F = TypeVar("_F", bound=Callable[..., Any])

# Where Dynamo makes the calls of the code that it traces.
_TRACERS = ("torch._dynamo.variables.torch", "torch._dynamo.utils")
_not_script: set[str | None] = set()


class Caller(enum.Enum):
    SCRIPT = enum.auto()
    LIBRARY = enum.auto()
    PYTORCH = enum.auto()


def caller(depth: int = 1) -> Caller:
    """Who called the function that calls this, or with a greater `depth`, who called that."""
    try:
        names = sys._getframe(depth + 1).f_globals
    except ValueError:  # the interpreter did, as it does for an exit handler
        return Caller.SCRIPT
    module = names.get("__name__")
    found = _classify(module, names.get("__file__"))
    if found is not Caller.SCRIPT:
        _not_script.add(module)
    return found


def caller_is_script() -> bool:
    """`caller() is Caller.SCRIPT` in less time, since PyTorch's optimizers ask for `device.type` all through a step."""
    try:
        module = sys._getframe(2).f_globals.get("__name__")
    except ValueError:
        return True
    return module not in _not_script and caller(2) is Caller.SCRIPT


# Code that Dynamo traces is told no, rather than have its graph broken.
vars(caller_is_script)["_dynamo_marked_constant"] = True


def asks_for_caller(function: _F) -> _F:
    """Keeps `torch.compile` from compiling a function that uses `caller`, of which it would warn."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


@cache
def _classify(module: str | None, file: str | None) -> Caller:
    if module in _TRACERS:
        return Caller.LIBRARY
    package = (module or "").partition(".")[0]
    if package in ("torch", "triton", "tutti"):
        return Caller.PYTORCH
    if package in ("__main__", "__mp_main__") or {"site-packages", "dist-packages"}.isdisjoint(
        PurePath(file or "").parts
    ):
        return Caller.SCRIPT
    # An installed package that was started with -m is the script.
    started = getattr(sys.modules["__main__"], "__package__", None) or ""
    return Caller.SCRIPT if package == started.partition(".")[0] else Caller.LIBRARY
