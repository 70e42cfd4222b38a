"""All the devices of a machine as one PyTorch device.

    import tutti
    model.to("tutti")

Importing it registers the device and touches no hardware. The pool starts when the first tensor is used.
"""

from typing import TypedDict

from . import _compatibility  # noqa: F401 - before the extension is loaded

# isort: split
from . import _C, _register
from ._build_info import VERSION
from ._errors import DeviceError, Error, OutOfMemoryError, Warning

__version__ = VERSION
__all__ = [
    "DeviceError",
    "DeviceStats",
    "Error",
    "OutOfMemoryError",
    "Stats",
    "Warning",
    "configure",
    "reset_stats",
    "stats",
    "synchronize",
]


class DeviceStats(TypedDict):
    name: str
    flops: float
    busy_seconds: float
    peak_bytes: int
    bytes_sent: int


class Stats(TypedDict):
    graphs_run: int
    plans_built: int
    strategies_searched: int
    plan_seconds: float
    strategy: str | None
    unsplit_ops: dict[str, int]
    devices: list[DeviceStats]


def configure(*, devices: str | None = None, strategy: str | None = None, timeout: float | None = None) -> None:
    """Change the settings that are given, or none if one is invalid. Live tensors move to the new pool.

    Args:
        devices: a comma list such as ``"4xcpu"``. By default ``TUTTI_DEVICES``, or else the usable cores in groups.
        strategy: ``"auto"``, ``"single"`` or ``"data"``. By default ``TUTTI_STRATEGY``, or else ``"auto"``.
        timeout: seconds without progress before a wait raises `DeviceError`. By default ``TUTTI_TIMEOUT``, or 300.
    """
    try:
        seconds = None if timeout is None else float(timeout)
    except (TypeError, ValueError):
        raise Error(f"tutti: timeout={timeout!r} is not valid. It takes a number of seconds.") from None
    _C.configure(None if devices is None else str(devices), None if strategy is None else str(strategy), seconds)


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
