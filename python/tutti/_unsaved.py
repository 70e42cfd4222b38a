"""Keeps a step that is only planned from writing its zeros into checkpoints."""

import contextlib
import io
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from functools import cache, wraps
from types import ModuleType
from typing import Any

import torch

from ._imports import when_imported

_guards = 0


def _has_tutti_tensors(saved: object) -> bool:
    found = []

    class Search(pickle.Pickler):
        def persistent_id(self, part: object) -> int | None:
            if not isinstance(part, torch.Tensor):
                return None
            found.append(part.device.type == "tutti")
            return 0

    Search(io.BytesIO()).dump(saved)
    return any(found)


def _guarded(save: Callable[..., Any], saved_name: str, target_name: str) -> Callable[..., Any]:
    @wraps(save)
    def guarded_save(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip((saved_name, target_name), args, strict=False)) | kwargs
        target = given.get(target_name)
        # Pickling any tensor saves its storage into a buffer. A checkpoint may have been copied to the CPU.
        if _guards and not isinstance(target, io.BytesIO):
            exists = isinstance(target, str | os.PathLike) and os.path.exists(target)
            if exists or _has_tutti_tensors(given.get(saved_name)):
                print(f"tutti: {target} was not written, since a planned step computes nothing.", file=sys.stderr)
                return None
        return save(*args, **kwargs)

    return guarded_save


@cache
def _install() -> None:
    def adapt_safetensors(module: ModuleType) -> None:
        vars(module)["save_file"] = _guarded(module.save_file, "tensors", "filename")

    torch.save = torch.serialization.save = _guarded(torch.save, "obj", "f")
    when_imported("safetensors.torch", adapt_safetensors)


def guard() -> None:
    """From now on `torch.save` and safetensors replace no file, and write no tensor of tutti's."""
    global _guards
    _install()
    _guards += 1


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    global _guards
    guard()
    try:
        yield
    finally:
        _guards -= 1
