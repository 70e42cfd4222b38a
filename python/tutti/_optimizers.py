"""What tutti does around the step of any optimizer."""

import warnings
from weakref import WeakKeyDictionary

import torch
from torch._compile import _disable_dynamo
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves

from . import _C
from ._errors import Error, Warning

_errors_seen: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()


def _was_never_computed(value: object) -> bool:
    try:
        if isinstance(value, torch.Tensor) and value.device.type == "tutti" and value.layout == torch.strided:
            value[(slice(1),) * value.dim()].cpu()
    except Error:
        return True
    return False


@_disable_dynamo
def _forget_lost_state(optimizer: Optimizer, *_: object) -> None:
    """SGD's momentum begins as the first gradient, so if that step fails it has no earlier value to fall back to."""
    seen, _errors_seen[optimizer] = _errors_seen.get(optimizer, Error._made), Error._made
    if seen == Error._made or not any(p.device.type == "tutti" for p in optimizer.state if torch.is_tensor(p)):
        return
    _C.synchronize()
    lost = [key for key, state in optimizer.state.items() if any(map(_was_never_computed, tree_leaves(state)))]
    for key in lost:
        del optimizer.state[key]
    _errors_seen[optimizer] = Error._made
    if lost:
        name = type(optimizer).__name__
        message = f"tutti: a failed step left {name} without state for {len(lost)} parameters, so they begin afresh."
        warnings.warn(message, Warning, stacklevel=2)


@_disable_dynamo
def _launch_step(*_: object) -> None:
    _C.optimizer_stepped()


def register() -> None:
    register_optimizer_step_pre_hook(_forget_lost_state)
    register_optimizer_step_post_hook(_launch_step)
