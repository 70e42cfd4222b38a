"""Makes `nn.DataParallel` call its module as it is, which is what it does on a machine without GPUs.

It would otherwise take tutti for a GPU: move a CPU model there unasked, and scatter its inputs with CUDA's streams.
"""

import importlib
from typing import Any


def register() -> None:
    module: Any = importlib.import_module("torch.nn.parallel.data_parallel")
    stock = module._get_available_device_type
    module._get_available_device_type = lambda: None if (found := stock()) == "tutti" else found
