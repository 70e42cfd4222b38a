"""Has PyTorch's profiler wait for the pool."""

from functools import wraps
from typing import Any

import torch

from . import _C


def register() -> None:
    """A profile of CUDA waits only for the GPU, which has yet to be given what tutti has pending."""
    stock: Any = torch.autograd.profiler.profile.__exit__

    @wraps(stock)
    def end(self: Any, *error: Any) -> Any:
        try:
            if self.enabled and self.use_device == "cuda" and _C.has_launched() and not _C.in_bad_fork():
                _C.synchronize()
        finally:
            result = stock(self, *error)
        return result

    torch.autograd.profiler.profile.__exit__ = end  # type: ignore[method-assign]
