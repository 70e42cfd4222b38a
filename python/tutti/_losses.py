"""Gives a chunked `linear_cross_entropy` the CPU's defaults, with which 16-bit inputs accumulate in float32.

PyTorch chooses them by the name of the device, and accumulates in the input's dtype on any that it doesn't know.
"""

from functools import wraps
from typing import Any

import torch


def _as_cpu(value: Any) -> Any:
    return torch.device("cpu") if isinstance(value, torch.device) and value.type == "tutti" else value


def register() -> None:
    options: Any = getattr(torch.nn, "LinearCrossEntropyOptions", None)
    stock = getattr(options, "_adjust", None)
    if stock is None:  # this PyTorch has no chunked form
        return

    @wraps(stock)
    def adjust(*args: Any, **kwargs: Any) -> Any:
        return stock(*map(_as_cpu, args), **{name: _as_cpu(value) for name, value in kwargs.items()})

    options._adjust = adjust
