"""What tutti does around the step of any optimizer."""

import inspect
import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from typing import Any

from torch._compile import _disable_dynamo
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from . import _C
from ._rewinding import forget_lost_state, note_changes, remember, rewind_dropped_steps


class _Farewell:
    """Python joins a thread before the engine would learn of its end, but only after it has freed its locals."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def __del__(
        self, current: Callable[[], int] = threading.get_ident, end: Callable[[], None] = _C.thread_ends
    ) -> None:
        # A fork and the interpreter's exit free the locals of other threads.
        if current() == self._thread:
            end()


class _Thread(threading.local):
    step: _C.OptimizerStep | None = None

    def __init__(self) -> None:
        self.farewell = None if threading.current_thread() is threading.main_thread() else _Farewell()


_thread = _Thread()


class _Closure:
    """Stands for an optimizer's closure, whose forward and backward passes are no part of the step."""

    def __init__(self, closure: Callable[..., Any], recorded: _C.OptimizerStep) -> None:
        self.__wrapped__ = closure
        self._recorded = recorded

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._recorded.pause()
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            self._recorded.resume()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


@_disable_dynamo
def _begin_step(optimizer: Optimizer) -> _C.OptimizerStep | None:
    """An optimizer that steps within another's step, as in Lookahead, is part of that one."""
    own = _C.OptimizerStep()
    recorded = own if own.is_active else _thread.step
    if recorded is not None:
        remember(optimizer, recorded)
    return recorded


def _whole(step: Callable[..., Any]) -> Callable[..., Any]:
    takes_closure = list(inspect.signature(step).parameters)[1:2] == ["closure"]

    @wraps(step)
    def whole_step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        outer, recorded = _thread.step, _begin_step(optimizer)
        if recorded is None:
            return step(optimizer, *args, **kwargs)
        if recorded is not outer:
            if args and (callable(args[0]) if takes_closure else inspect.isroutine(args[0])):
                args = (_Closure(args[0], recorded), *args[1:])
            if callable(kwargs.get("closure")):
                kwargs["closure"] = _Closure(kwargs["closure"], recorded)
        try:
            _thread.step = recorded
            with nullcontext() if recorded is outer else recorded:
                result = step(optimizer, *args, **kwargs)
        except BaseException:
            rewind_dropped_steps()
            raise
        finally:
            _thread.step = outer
        note_changes(optimizer)
        return result

    return _disable_dynamo(whole_step, recursive=False)


@_disable_dynamo
def _launch_step(*_: object) -> None:
    _C.optimizer_stepped()


def _subclasses(kind: type) -> set[Any]:
    return {kind}.union(*map(_subclasses, kind.__subclasses__()))


def register() -> None:
    # A hook after the step would not hear of one that raises. PyTorch passes each class's step() through this function.
    with_hooks = Optimizer.profile_hook_step
    Optimizer.profile_hook_step = staticmethod(lambda step: with_hooks(_whole(step)))  # type: ignore[method-assign, assignment]
    for kind in _subclasses(Optimizer):
        step: Any = vars(kind).get("step")
        if getattr(step, "__code__", None) is with_hooks(register).__code__:  # it was used before tutti was imported
            kind.step = Optimizer.profile_hook_step(step.__wrapped__)
            kind.step.hooked = True
    register_optimizer_step_pre_hook(forget_lost_state)
    register_optimizer_step_post_hook(_launch_step)
