"""`watch`: tells the engine's watcher what only Python knows, namely the layers' calls and the optimizers' steps."""

import atexit
import functools
import weakref
from collections.abc import Iterable

import torch
from torch import nn
from torch._compile import _disable_dynamo
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from . import _C
from ._errors import Error

_SETTLING_STEPS = 3
"""A script may still replace layers, or load parameters in place of others, until training is under way."""


def _tensors(values: Iterable[object]) -> list[torch.Tensor]:
    return [value for value in values if type(value) is torch.Tensor]


class _Watch:
    """Its hooks are global, since a module's own would be copied and saved with it, and turn off its fast paths."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._parameters: dict[int, tuple[int, weakref.ref[nn.Parameter]]] = {}
        self._layers: dict[int, tuple[str, weakref.ref[nn.Module]]] = {}
        self._watcher = self._start(model)
        self._has_run = False
        self._layer_hook = register_module_forward_hook(self._layer_called)
        self.finish = weakref.finalize(model, self._finish, id(model))

    def _start(self, model: nn.Module) -> _C.Watcher:
        named = list(model.named_parameters())
        watcher = _C.start_watcher(named)
        self._parameters = {id(p): (position, weakref.ref(p)) for position, (_, p) in enumerate(named)}
        self._layers = {id(m): (name, weakref.ref(m)) for name, m in model.named_modules() if not m._modules}
        return watcher

    def _position(self, tensor: torch.Tensor) -> int | None:
        position, known = self._parameters.get(id(tensor), (None, None))
        return position if known is not None and known() is tensor else None

    def _settle(self) -> None:
        model = self._model()
        if model is None:
            return
        if [self._position(p) for p in model.parameters()] == list(range(len(self._parameters))):
            self._watcher.attach()
        else:
            self._watcher.stop()
            self._watcher = self._start(model)

    def _layer_called(self, module: nn.Module, inputs: tuple[object, ...], output: object) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled() or id(module) not in self._layers:
            return
        name, known = self._layers[id(module)]
        if known() is not module or torch._C._get_tracing_state():
            return
        if not self._has_run:
            self._has_run = True
            self._settle()
        outputs = output if isinstance(output, tuple | list) else (output,)
        self._watcher.layer_called(name, _tensors(inputs), _tensors(outputs))
        if not self._watcher.judging:
            self._layer_hook.remove()

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        held: list[int] = []
        if self._watcher.judging:
            if self._watcher.steps < _SETTLING_STEPS:
                self._settle()
            positions = (self._position(p) for group in optimizer.param_groups for p in group["params"])
            held = [position for position in positions if position is not None]
        else:
            self._layer_hook.remove()
        self._watcher.optimizer_stepped(held)

    def _finish(self, key: int) -> None:
        """The model has been dropped, or the program is ending."""
        del _watches[key]
        self._layer_hook.remove()
        self._watcher.finish()

    def stop(self) -> None:
        self.finish.detach()
        self._layer_hook.remove()
        self._watcher.stop()


_watches: dict[int, _Watch] = {}
"""By the identity of the model."""


@_disable_dynamo
def _optimizer_stepped(optimizer: Optimizer, *_: object) -> None:
    for each in list(_watches.values()):
        each.optimizer_stepped(optimizer)


def _finish_all() -> None:
    for each in list(_watches.values()):
        each.finish()


@functools.cache
def _register() -> None:
    # The hook stays for good: a model may be collected while an optimizer is going through its hooks.
    register_optimizer_step_post_hook(_optimizer_stepped)
    # `weakref`'s own call at exit may come after the engine has shut down.
    atexit.register(_finish_all)


def watch(model: nn.Module) -> None:
    """Warn once, with `tutti.Warning`, if some of the model's parameters are not learning.

    Within 50 steps it names those that no gradient reaches, whose gradient is all zero, or that no optimizer updates.
    At any step it reports a NaN, and where that began. Parameters that require no gradient are left out.

    The model may be on any device, now or later, and is not kept alive. A second call starts again.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"tutti: watch takes a torch.nn.Module, not {type(model).__name__}. Pass the model itself.")
    started = _Watch(model)
    if earlier := _watches.get(id(model)):
        earlier.stop()
    _watches[id(model)] = started
    _register()
