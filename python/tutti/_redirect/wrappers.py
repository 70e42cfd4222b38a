"""DDP and FSDP on one rank. Neither has anything to exchange, and the pool shards the model by itself."""

import contextlib
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from .._imports import when_imported
from .data_parallel import moved, send_to_pool
from .devices import TUTTI
from .modules import on_tutti
from .patching import do_nothing, replace


def _no_context(*args: Any, **kwargs: Any) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


def _init_ddp(self: Any, module: nn.Module, device_ids: Any = None, *args: Any, **kwargs: Any) -> None:
    nn.Module.__init__(self)
    self.process_group = torch.distributed.distributed_c10d._get_default_group()  # raises as ever if there is none
    self.module, self.device_ids, self.require_backward_grad_sync = module, device_ids, True
    self.output_device = device_ids[0] if device_ids else None
    self.device = TUTTI if on_tutti(module) else torch.device("cpu")


def _forward_ddp(self: Any, *inputs: Any, **kwargs: Any) -> Any:
    if self.device_ids and self.device == TUTTI:
        inputs, kwargs = moved((inputs, kwargs), TUTTI)
    return self.module(*inputs, **kwargs)


_DDP_METHODS: dict[str, Any] = {
    "__init__": _init_ddp,
    "forward": _forward_ddp,
    "join": _no_context,
    "register_comm_hook": do_nothing,
    "_set_static_graph": do_nothing,
    "__getstate__": lambda self: {**vars(self), "process_group": None},
    "__setstate__": nn.Module.__setstate__,
}


class _MixedPrecision:
    """FSDP computes with copies of the weights in this dtype, and keeps the weights as they are. So does autocast."""

    def __init__(self, forward: Any, dtype: torch.dtype) -> None:
        self.__wrapped__, self.dtype = forward, dtype

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(
            torch.Tensor, lambda x: x.to(self.dtype) if x.is_floating_point() else x, (args, kwargs)
        )
        with torch.autocast("tutti", self.dtype):
            return self.__wrapped__(*args, **kwargs)


def _take_to_pool(module: nn.Module, policy: Any) -> None:
    send_to_pool(module, None)
    module.register_forward_pre_hook(_move_inputs, with_kwargs=True)
    if (dtype := getattr(policy, "param_dtype", None)) in (torch.float16, torch.bfloat16):
        vars(module)["forward"] = _MixedPrecision(module.forward, dtype)


def _clip_grad_norm(module: nn.Module, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
    return nn.utils.clip_grad_norm_(module.parameters(), max_norm, norm_type)


def _move_inputs(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return moved((args, kwargs), TUTTI)


def _new_fsdp(cls: type, module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    """The module stands for its wrapper, whose `state_dict` has the module's own keys."""
    for part in module.modules():
        if any(parameter.is_meta for parameter in part.parameters(recurse=False)):
            initialize = kwargs.get("param_init_fn")
            initialize(part) if initialize else part.to_empty(device=TUTTI, recurse=False).reset_parameters()  # type: ignore[operator]
    _take_to_pool(module, kwargs.get("mixed_precision"))

    vars(module).update(no_sync=_no_context, clip_grad_norm_=partial(_clip_grad_norm, module))
    return module


def _adapt_fsdp(fsdp: ModuleType) -> None:
    idle = {name: do_nothing for name in vars(fsdp.FSDPModule) if name.startswith(("set_", "reshard", "unshard"))}

    def fully_shard(module: Any, *, mp_policy: Any = None, **options: Any) -> Any:
        modules: list[nn.Module] = module if isinstance(module, list) else [module]
        for each in modules:
            _take_to_pool(each, mp_policy)

            vars(each).update(idle)
        return module

    replace(fsdp, "fully_shard", lambda stock: fully_shard)
    wrapper = fsdp.FullyShardedDataParallel
    wrapper.__new__ = staticmethod(_new_fsdp)
    wrapper.state_dict_type = staticmethod(_no_context)
    wrapper.optim_state_dict = staticmethod(lambda model, optim, *args, **kwargs: optim.state_dict())
    wrapper.optim_state_dict_to_load = staticmethod(lambda model, optim, optim_state_dict, **kwargs: optim_state_dict)


def replace_ddp() -> None:
    for name, method in _DDP_METHODS.items():
        setattr(DistributedDataParallel, name, method)


def install() -> None:
    when_imported("torch.distributed.fsdp", _adapt_fsdp)
