"""Completes in Python the registration that loading the extension began."""

import atexit

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import _C, _device_module


def register() -> None:
    if hasattr(torch, "tutti"):  # the package is being reloaded
        return
    torch.utils.rename_privateuse1_backend("tutti")
    torch._register_device_module("tutti", _device_module)
    torch.utils.generate_methods_for_privateuse1_backend()
    register_optimizer_step_post_hook(lambda optimizer, args, kwargs: _C.optimizer_stepped())
    atexit.register(_C.shut_down)
    # A script may have seeded PyTorch before it imported tutti.
    _device_module.manual_seed(torch.initial_seed())
