"""`nn.DataParallel` as one call of its module on the whole batch, which the pool splits by itself.

What scripts rely on besides is kept: its attributes, and that it moves the inputs, and on one GPU the module, there.
"""

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_map_only

from .devices import TUTTI, index_of, pool_size
from .modules import note_sent
from .patching import replace

_HOST = -1  # as an `output_device`


def moved(tree: Any, device: torch.device | str) -> Any:
    kinds = (torch.Tensor, PackedSequence)  # the second keeps its batch sizes on the CPU
    return tree_map_only(kinds, lambda leaf: leaf.to(device), tree, is_leaf=lambda node: isinstance(node, kinds))


def send_to_pool(module: nn.Module, index: int | None) -> None:
    """A module on the meta device stays there, for the script to materialize."""
    if not any(parameter.is_meta for parameter in module.parameters()):
        module.to(TUTTI)
    note_sent(module, index)


def _call(module: nn.Module, args: Any, kwargs: Any, output_device: Any) -> Any:
    first = next(module.parameters(), None)
    if first is None or first.device == TUTTI:
        args, kwargs = moved((args, kwargs), TUTTI)
    output = module(*args, **kwargs)
    return moved(output, "cpu") if output_device == _HOST else output


def _init(
    self: Any, module: nn.Module, device_ids: Sequence[Any] | None = None, output_device: Any = None, dim: int = 0
) -> None:
    super(nn.DataParallel, self).__init__()
    self.module, self.dim, self.src_device_obj = module, dim, TUTTI
    self.device_ids = list(range(pool_size())) if device_ids is None else [index_of(each) for each in device_ids]
    if not self.device_ids:
        raise ValueError("DataParallel needs at least one device in device_ids. Leave it out to use them all.")
    if output_device is None:
        output_device = self.device_ids[0]
    self.output_device = _HOST if output_device == _HOST else index_of(output_device)
    # A script that was written on one GPU may count on this move, however many devices it sees now.
    send_to_pool(module, self.device_ids[0] if len(self.device_ids) == 1 else None)


def _forward(self: Any, *inputs: Any, **kwargs: Any) -> Any:
    # One that was pickled on a machine without GPUs has no `output_device`.
    return _call(self.module, inputs, kwargs, getattr(self, "output_device", None))


def _data_parallel(
    module: nn.Module,
    inputs: Any,
    device_ids: Sequence[Any] | None = None,
    output_device: Any = None,
    dim: int = 0,
    module_kwargs: Any = None,
) -> Any:
    if not isinstance(inputs, tuple):
        inputs = () if inputs is None else (inputs,)
    return _call(module, inputs, module_kwargs or {}, output_device)


def install() -> None:
    replace(nn.DataParallel, "__init__", lambda stock: _init)
    replace(nn.DataParallel, "forward", lambda stock: _forward)
    replace(nn.parallel, "data_parallel", lambda stock: _data_parallel)
    vars(importlib.import_module("torch.nn.parallel.data_parallel"))["data_parallel"] = _data_parallel
