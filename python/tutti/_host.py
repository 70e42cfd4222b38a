"""What the engine asks of Python: where the user's code is, and what its parameters are called."""

import gc
import os
import sys
import warnings
from collections.abc import Iterable
from types import FrameType

import torch

from ._errors import Warning

_LIBRARIES = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))
_remembered: dict[int, str] = {}
"""Names by the address of a storage, for parameters whose module may be gone."""


def _user_frame() -> tuple[FrameType | None, int]:
    """The innermost frame outside PyTorch and tutti, and how far above the caller's it is."""
    frame: FrameType | None = sys._getframe(1)
    depth = 0
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def user_line() -> str:
    frame, _ = _user_frame()
    if frame is None:
        return ""
    return f"{frame.f_code.co_filename}:{frame.f_lineno}".encode(errors="backslashreplace").decode()


def warn(message: str) -> None:
    warnings.warn(f"tutti: {message}", Warning, stacklevel=_user_frame()[1] + 1)


def remember_names(parameters: Iterable[torch.Tensor]) -> None:
    dense = (p for p in parameters if p.device.type == "tutti" and p.layout == torch.strided)
    if storages := [p.untyped_storage().data_ptr() for p in dense]:
        _remembered.update(zip(storages, parameter_names(storages), strict=True))


def parameter_names(storages: list[int]) -> list[str]:
    """Names each as the outermost module that holds it does, after that module's class if there are several."""
    modules = [
        each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module) and "_modules" in vars(each)
    ]
    children = {id(child) for module in modules for child in module._modules.values()}
    wanted, models = set(storages), []
    for module in (module for module in modules if id(module) not in children):
        dense = (
            (name, p) for name, p in module.named_parameters() if p.device.type == "tutti" and p.layout == torch.strided
        )
        if names := {address: name for name, p in dense if (address := p.untyped_storage().data_ptr()) in wanted}:
            models.append((type(module).__name__, names))
    found: dict[int, str] = {}
    kinds = [kind for kind, _ in models]
    for index, (kind, names) in enumerate(models):
        number = f"#{kinds[: index + 1].count(kind)}" if kinds.count(kind) > 1 else ""
        prefix = f"{kind}{number}." if len(models) > 1 else ""
        found = {address: prefix + name for address, name in names.items()} | found
    found = _remembered | found
    return [found.get(address, "").encode(errors="backslashreplace").decode() for address in storages]
