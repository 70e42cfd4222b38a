"""Completes in Python the registration that loading the extension began."""

import atexit

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import _C, _compile, _device_module, _libraries, _storage


def register() -> None:
    if hasattr(torch, "tutti"):  # the package is being reloaded
        return
    torch.utils.rename_privateuse1_backend("tutti")
    torch._register_device_module("tutti", _device_module)
    torch.utils.generate_methods_for_privateuse1_backend()
    _storage.register()
    _compile.register()
    _libraries.register()
    register_optimizer_step_post_hook(lambda optimizer, args, kwargs: _C.optimizer_stepped())
    atexit.register(_C.shut_down)
    # A script may have seeded PyTorch before it imported tutti.
    _device_module.manual_seed(torch.initial_seed())
