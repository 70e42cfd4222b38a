"""Whether a training step fits on GPUs that this machine need not have."""

import contextlib
import gc
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TypedDict

from torch._compile import _disable_dynamo
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from . import _C, _unsaved
from ._errors import Error
from ._paths import as_path
from ._reporting import remembering_names
from ._script import run_as_main

GPU_COUNTS = (1, 2, 4, 8)


class Fit(TypedDict):
    gpus: int
    fits: bool
    plan: str
    seconds: float
    peak_bytes: int
    memory_bytes: int
    host_peak_bytes: int
    host_memory_bytes: int
    details: str


def plan_with_table(
    step: Callable[[], object], assume: str, gpus: int | Sequence[int], report: str | os.PathLike[str] | None
) -> tuple[list[Fit], str]:
    counts = list(gpus) if isinstance(gpus, Sequence) else [gpus]
    if not callable(step) or not isinstance(assume, str) or any(type(n) is not int or abs(n) >> 31 for n in counts):
        raise Error(
            "tutti: plan() takes a function, a kind of GPU such as 'h100', and numbers of GPUs, not "
            f"{step!r}, {assume!r} and {gpus!r}."
        )
    with remembering_names(), _unsaved.guarded():
        return _C.plan(step, assume, counts, None if report is None else as_path(report, "plan"))


def plan(
    step: Callable[[], object],
    *,
    assume: str,
    gpus: int | Sequence[int] = GPU_COUNTS,
    report: str | os.PathLike[str] | None = None,
) -> list[Fit]:
    """Record a training step without computing it, and predict its plan, memory and time for each number of GPUs.

    It must come before any other tensor goes to tutti. The settings ``strategy`` and ``host_memory`` apply, and
    ``memory`` takes the place of the GPU's own.

    Args:
        step: makes its model and trains it for one step. What it reads of the model's results is zero, and whatever
            it sends to tutti loses its values, so do not give it a model that you still need.
        assume: ``"h100"``, ``"a100"``, ``"rtx4090"`` or ``"t4"``.
        gpus: how many of them, or several such numbers.
        report: where to write an HTML page, with the details for the fewest GPUs that will do.
    """
    return plan_with_table(step, assume, gpus, report)[0]


class _FirstStepOver(BaseException):
    """Passes through a script's `except Exception`."""


def _parameters_of(optimizer: Optimizer) -> set[int]:
    groups = vars(optimizer).get("param_groups", ())
    return {id(p) for group in groups for p in group["params"] if p.device.type == "tutti"}


@contextlib.contextmanager
def _ending_after_first_step() -> Iterator[None]:
    """The step is over when every optimizer has had its turn, or when one is to have its second."""
    stepped: list[Optimizer] = []

    @_disable_dynamo
    def before(optimizer: Optimizer, *_: object) -> None:
        if optimizer in stepped:
            raise _FirstStepOver

    @_disable_dynamo
    def after(optimizer: Optimizer, *_: object) -> None:
        if _parameters_of(optimizer):
            stepped.append(optimizer)
        held = (_parameters_of(each) for each in gc.get_objects() if issubclass(type(each), Optimizer))
        if stepped and set().union(*held) == set().union(*map(_parameters_of, stepped)):
            raise _FirstStepOver

    with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
        try:
            yield
        except _FirstStepOver:
            pass
        except SystemExit as ending:
            if ending.code not in (None, 0):
                raise


def first_step_of(argv: list[str], *, is_module: bool) -> Callable[[], None]:
    """The script's prints go to the standard error stream, which leaves the other to the answer."""

    def step() -> None:
        # The script's exit handlers may save too.
        _unsaved.guard()
        with _ending_after_first_step(), contextlib.redirect_stdout(sys.stderr):
            run_as_main(argv, is_module=is_module)

    return step
