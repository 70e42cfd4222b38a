"""Loads what was saved from CUDA, and saves what the script would have saved there."""

from typing import Any

import torch

from .devices import TUTTI, translate
from .patching import Function, replace


def _tag(storage: Any) -> str | None:
    """With CUDA's tag, the file loads where the script ran before, and `map_location={"cuda:0": ...}` applies."""
    return "cuda:0" if storage.device == TUTTI else None


def _restore(storage: Any, location: str) -> Any:
    return storage.to(device=TUTTI) if location.partition(":")[0] in ("cuda", "tutti") else None


def _storage_to(stock: Function) -> Function:
    return lambda self, *, device, non_blocking=False: stock(self, device=translate(device), non_blocking=non_blocking)


def _storage_cuda(stock: Function) -> Function:
    return lambda self, device=None, non_blocking=False: self.to(device=TUTTI, non_blocking=non_blocking)


def _jit_load(stock: Function) -> Function:
    return lambda f, map_location=None, *args, **kwargs: stock(f, translate(map_location), *args, **kwargs)


def install() -> None:
    torch.serialization.register_package(15, _tag, _restore)  # after the CPU's 10, and before CUDA's 20
    # For `map_location=lambda storage, location: storage.cuda(1)`.
    replace(torch.UntypedStorage, "to", _storage_to)
    replace(torch.UntypedStorage, "cuda", _storage_cuda)
    replace(torch.jit, "load", _jit_load)
