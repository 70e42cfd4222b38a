"""Pins the modules that a script spreads over several GPUs. While they are all on one, they have the whole pool.

Only modules with parameters or buffers count. A batch or a loss on another GPU is no reason to confine the model.
"""

import warnings
import weakref
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import nn

import tutti

from .devices import TUTTI, index_of, is_gpu, pool_size
from .patching import Function, replace

# By `id`, since a module need not be hashable, and in the order of sending, so that a part overrides its whole.
_sent: dict[int, tuple[weakref.ref[nn.Module], int]] = {}
_pinning = False
_warned = False


def _tensors(module: nn.Module, recurse: bool = True) -> Iterator[torch.Tensor]:
    return chain(module.parameters(recurse), module.buffers(recurse))


def on_tutti(module: nn.Module) -> bool:
    return any(tensor.device == TUTTI for tensor in _tensors(module))


def _place(module: nn.Module, index: int | None) -> None:
    """`tutti.place`, without bringing back what the script has since moved to the CPU."""
    if all(tensor.device == TUTTI for tensor in _tensors(module)):
        tutti.place(module, index)
        return
    for tensor in _tensors(module, recurse=False):
        if tensor.device == TUTTI:
            tutti.place(tensor, index)
    for child in filter(on_tutti, module.children()):
        _place(child, index)


def _warn_of_folding(index: int, size: int) -> None:
    global _warned
    if index >= size and not _warned:
        _warned = True
        message = (
            f"tutti: the script sends a module to cuda:{index}, but the pool ends at index {size - 1}. "
            f"From here on cuda:N means device N % {size}."
        )
        warnings.warn(message, tutti.Warning, stacklevel=4)


def note_sent(module: nn.Module, index: int | None) -> None:
    """Records that `module` has gone to this GPU, or with None to no GPU in particular, and brings the pins in line."""
    global _pinning
    for part in module.modules():
        _sent.pop(id(part), None)
    if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
        index = None  # the script has asked for several devices, and only keeps the master copy on this one
    if on_tutti(module):
        if index is not None:
            key = id(module)
            _sent[key] = weakref.ref(module, lambda _: _sent.pop(key, None)), index
        elif _pinning:
            _place(module, None)

    entries = list(_sent.values())
    if not _pinning and len({each for _, each in entries}) < 2:
        return
    live = [(sent, each) for reference, each in entries if (sent := reference()) is not None and on_tutti(sent)]
    size = pool_size()
    indices = {each for _, each in live}
    if len(indices) > 1:
        _warn_of_folding(max(indices), size)
    was_pinning, _pinning = _pinning, len({each % size for each in indices}) > 1
    for sent, each in live:
        if _pinning != was_pinning or (_pinning and sent is module):
            _place(sent, each % size if _pinning else None)


def _mover(stock: Function) -> Function:
    def move(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        moved = stock(self, *args, **kwargs)
        device = kwargs.get("device", args[0] if args else None)
        # tutti's own name is what `x.device` gives, whichever GPU the script believes `x` to be on.
        if (is_gpu(device) and str(device) not in ("tutti", "tutti:0")) or (
            device is None and stock.__name__ == "cuda"
        ):
            note_sent(self, index_of(device))
        return moved

    return move


def install() -> None:
    for name in ("to", "to_empty", "cuda"):
        replace(nn.Module, name, _mover)
