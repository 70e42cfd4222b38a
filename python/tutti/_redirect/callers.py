"""Tells who is asking about CUDA, because one answer does not suit everyone.

| Caller    | Sees                                          | Since                                                   |
|-----------|-----------------------------------------------|---------------------------------------------------------|
| `SCRIPT`  | a GPU per device, and tensors that are on one | its checks guard `.cuda()` calls and assertions         |
| `LIBRARY` | one GPU, and tensors that are not on it       | it starts processes on more, and CUDA kernels on them   |
| `PYTORCH` | the machine as it is                          | it knows tutti, and goes on to call the driver directly |
"""

import enum
import sys
from functools import cache
from pathlib import PurePath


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
    return _classify(names.get("__name__"), names.get("__file__"))


@cache
def _classify(module: str | None, file: str | None) -> Caller:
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
