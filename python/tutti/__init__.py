"""All the devices of a machine as one PyTorch device.

    import tutti
    model.to("tutti")

Importing it registers the device and touches no hardware. The pool starts when the first tensor is used.
"""

import os
from collections.abc import Sequence
from itertools import chain
from types import EllipsisType
from typing import TypedDict, TypeVar, cast, overload

import torch
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket

from . import _compatibility  # noqa: F401 - it finds the extension

# isort: split
from . import _C, _register
from ._build_info import VERSION
from ._errors import DeviceError, Error, OutOfMemoryError, Warning
from ._loader import DataLoader, data
from ._notebook import Report
from ._paths import as_path
from ._plan import Fit, plan
from ._redirect import redirect_cuda
from ._watch import watch

__version__ = VERSION
__all__ = [
    "DataLoader",
    "DeviceError",
    "DeviceStats",
    "Error",
    "Fit",
    "OutOfMemoryError",
    "Report",
    "Stats",
    "Warning",
    "configure",
    "data",
    "explain",
    "place",
    "plan",
    "redirect_cuda",
    "register_rule",
    "report",
    "reset_stats",
    "stats",
    "synchronize",
    "trace",
    "watch",
]

_Placeable = TypeVar("_Placeable", bound=torch.Tensor | torch.nn.Module)


class DeviceStats(TypedDict):
    name: str
    flops: float
    busy_seconds: float
    peak_bytes: int
    bytes_sent: int
    memory_bytes: int
    bytes_offloaded: int
    bytes_fetched: int


class Stats(TypedDict):
    graphs_run: int
    graphs_replayed: int
    plans_built: int
    strategies_searched: int
    plan_seconds: float
    strategy: str | None
    unsplit_ops: dict[str, int]
    devices: list[DeviceStats]
    host_peak_bytes: int
    host_memory_bytes: int
    control_seconds: float
    control_bytes: int


def configure(
    *,
    devices: str | None = None,
    memory: str | int | Sequence[str | int] | None = None,
    host_memory: str | int | None = None,
    strategy: str | None = None,
    timeout: float | None = None,
) -> None:
    """Change the settings that are given, or none if one is invalid. Live tensors move to the new pool.

    Args:
        devices: a comma list of ``"cuda:1"``, ``"4xcpu"`` or ``"4xsim"``. By default ``TUTTI_DEVICES``, or else every
            visible GPU, or else the usable cores in groups.
        memory: a cap for each device, such as ``"11GiB"`` or a number of bytes, or a list of them. By default
            ``TUTTI_MEMORY``, or else ``"auto"``: what the device has free.
        host_memory: a cap on what is offloaded to the host, such as ``"48GiB"``, or 0 to offload nothing. By default
            ``TUTTI_HOST_MEMORY``, or else ``"auto"``: most of what the machine has free.
        strategy: ``"auto"``, ``"single"``, ``"data"``, ``"pipeline"``, ``"tensor"``, or a mesh such as
            ``"data=2,tensor=4"``. By default ``TUTTI_STRATEGY``, or else ``"auto"``.
        timeout: seconds without progress before a wait raises `DeviceError`. By default ``TUTTI_TIMEOUT``, or 300.
    """
    try:
        seconds = None if timeout is None else float(timeout)
    except (TypeError, ValueError):
        raise Error(f"tutti: timeout={timeout!r} is not valid. It takes a number of seconds.") from None
    _C.configure(_as_text(devices), _as_text(strategy), seconds, _as_text(memory), _as_text(host_memory))


def _as_text(setting: object) -> str | None:
    if isinstance(setting, list | tuple):
        return ",".join(map(str, setting))
    return None if setting is None else str(setting)


def place(target: _Placeable, index: int | None) -> _Placeable:
    """Pin a module or a tensor to one device of the pool, and return it. With ``None``, let it go anywhere again.

    A module is moved to tutti in place, and a tensor that is elsewhere is copied there. The ops that use either follow
    it, and transfers are inserted.
    """
    if not isinstance(target, torch.Tensor | torch.nn.Module):
        raise Error(f"tutti: place() takes a module or a tensor, not {type(target).__name__}.")
    devices = len(_C.device_names())
    if index is not None and (isinstance(index, bool) or index not in range(devices)):
        raise Error(f"tutti: place() was given device {index!r}, but the pool has only 0 to {devices - 1}.")
    index = None if index is None else int(index)
    if isinstance(target, torch.Tensor):
        return cast(_Placeable, _C.place(target.to("tutti"), index))
    for tensor in chain(target.to("tutti").parameters(), target.buffers()):
        _C.place(tensor, index)
    return target


def register_rule(op: str | OpOverload | OpOverloadPacket | CustomOpDef, rule: str) -> None:
    """Say how a custom op splits, with a word for each dimension of its tensor arguments and of its results.

        tutti.register_rule("mylib::rms_norm", "... d!, d -> ... d")

    Dimensions with one word are split together, and ``...`` stands for leading ones. A word is never split if it is
    marked ``!``, or if some result lacks it, unless ``+`` says that such results are sums over it. A later rule
    replaces an earlier one.
    """
    if isinstance(op, CustomOpDef):
        op = op._qualname
    elif isinstance(op, OpOverloadPacket):
        op = op._qualified_op_name
    elif isinstance(op, OpOverload):
        op = op._name
    if not isinstance(op, str) or not isinstance(rule, str):
        raise Error(f"tutti: register_rule() takes an op or its name, and a rule as text, not {op!r} and {rule!r}.")
    _C.register_rule(op, rule)


def explain() -> str:
    """The last training step's plan: its strategy, what is where, predictions, and the alternatives that lost."""
    return _C.explain()


@overload
def report(path: str | os.PathLike[str]) -> None: ...
@overload
def report() -> Report: ...
def report(path: str | os.PathLike[str] | EllipsisType = ...) -> Report | None:
    """Write one self-contained HTML page about the run. Without a path, return it for a notebook to show.

    It has the last training step's plan by module, timeline, memory and traffic, and what has held the run back since
    the stats were reset. Waits for what has been launched.
    """
    if isinstance(path, EllipsisType):
        return Report(_C.report_html())
    _C.report(as_path(path, "report"))
    return None


def trace(path: str | os.PathLike[str]) -> None:
    """Write the last training step in Chrome's JSON format, which Perfetto opens. Waits for what has been launched."""
    _C.trace(as_path(path, "trace"))


def synchronize() -> None:
    """Run what is pending, wait for it, and raise any deferred error."""
    _C.synchronize()


def stats() -> Stats:
    """Wait for what has been launched and return its counts. Ops that are only recorded stay pending."""
    return _C.stats()


def reset_stats() -> None:
    """Wait for what has been launched and start the counts again."""
    _C.reset_stats()


_register.register()
