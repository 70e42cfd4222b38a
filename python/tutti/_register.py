"""Completes in Python the registration that loading the extension began."""

import atexit

import torch
from torch.utils import backend_registration

from . import (
    _C,
    _compile,
    _data_parallel,
    _device_module,
    _flags,
    _libraries,
    _losses,
    _native,
    _optimizers,
    _profiler,
    _quantized,
    _scalers,
    _storage,
)


def register() -> None:
    if hasattr(torch, "tutti"):  # the package is being reloaded
        return
    backend_registration.rename_privateuse1_backend("tutti")
    torch._register_device_module("tutti", _device_module)
    backend_registration.generate_methods_for_privateuse1_backend()
    torch.accelerator.get_memory_info = torch.accelerator.memory.get_memory_info = _device_module.mem_get_info
    _storage.register()
    _compile.register()
    _data_parallel.register()
    _flags.register()
    _libraries.register()
    _quantized.register()
    _losses.register()
    _native.register()
    _optimizers.register()
    _profiler.register()
    _scalers.register()
    atexit.register(_C.shut_down)
    # A script may have seeded PyTorch before it imported tutti.
    _device_module.manual_seed(torch.initial_seed())
