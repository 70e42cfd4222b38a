"""Lightning's `Trainer` and `Fabric` get one GPU, the pool, where they would start a process for each of several."""

import inspect
from types import ModuleType
from typing import Any

from .._imports import when_imported
from .distributed import notice
from .patching import Function, replace

_CONNECTORS = {
    "lightning.pytorch.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "pytorch_lightning.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "lightning.fabric.connector": "_Connector",
    "lightning_fabric.connector": "_Connector",
}


def _is_data_parallel(strategy: Any) -> bool:
    return (
        (strategy if isinstance(strategy, str) else type(strategy).__name__).lower().startswith(("dp", "ddp", "fsdp"))
    )


def _count(devices: Any) -> int:
    """Of `4`, `"4"`, `[0, 1]` or `"0,1"`. All that there are, `-1` or `"auto"`, is one."""
    if isinstance(devices, str):
        return int(devices) if devices.isdigit() else len(devices.strip(", ").split(","))
    return (1 if devices == -1 else devices) if isinstance(devices, int) else len(devices)


def _connector(stock: Function) -> Function:
    signature = inspect.signature(stock)

    def init(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        if given["accelerator"] in ("auto", "gpu", "cuda") and given["devices"]:
            count = _count(given["devices"]) * given["num_nodes"]
            if count > 1:
                notice()
            if count > 0:
                given.update(devices=1, num_nodes=1)
            if _is_data_parallel(given["strategy"]):
                given["strategy"] = "auto"
        stock(*call.args, **call.kwargs)

    return init


def _adapt(module: ModuleType) -> None:
    replace(getattr(module, _CONNECTORS[module.__name__], None), "__init__", _connector)


def install() -> None:
    for name in _CONNECTORS:
        when_imported(name, _adapt)
