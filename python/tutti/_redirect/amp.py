"""Mixed precision. `torch.cuda.amp` is a thin layer over `torch.amp`, so it follows."""

from typing import Any

import torch
from torch.amp import autocast_mode

from .devices import translate_type
from .patching import Function, replace


def _autocast(stock: Function) -> Function:
    def init(self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        stock(self, translate_type(device_type), *args, **kwargs)

    return init


def _grad_scaler(stock: Function) -> Function:
    def init(self: Any, device: Any = "cuda", *args: Any, **kwargs: Any) -> None:
        stock(self, translate_type(device.type if isinstance(device, torch.device) else device), *args, **kwargs)

    return init


def _cast(stock: Function) -> Function:
    """What `custom_fwd(cast_inputs=...)` casts with."""
    return lambda value, device_type, dtype: stock(value, translate_type(device_type), dtype)


def _state_call(stock: Function) -> Function:
    """These take a device type first. Their older forms, which have none, mean CUDA."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if "device_type" in kwargs:
            kwargs["device_type"] = translate_type(kwargs["device_type"])
        elif args and isinstance(args[0], str):
            args = (translate_type(args[0]), *args[1:])
        else:
            args = ("tutti", *args)
        return stock(*args, **kwargs)

    return call


def install() -> None:
    replace(autocast_mode.autocast, "__init__", _autocast)
    replace(torch.amp.GradScaler, "__init__", _grad_scaler)
    replace(autocast_mode, "_cast", _cast)
    for name in ("is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype"):
        replace(torch, name, _state_call)
    replace(torch, "get_autocast_gpu_dtype", lambda stock: lambda: torch.get_autocast_dtype("tutti"))
    replace(torch, "set_autocast_gpu_dtype", lambda stock: lambda dtype: torch.set_autocast_dtype("tutti", dtype))
