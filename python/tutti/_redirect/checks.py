"""Makes `x.is_cuda` and `x.device.type == "cuda"` hold for a tutti tensor, in the script's own code only.

PyTorch and installed libraries ask in order to hand `data_ptr()` to cuDNN, Triton or a kernel of their own, so they are
told the truth. `x.device` remains tutti's for everyone, which keeps it valid wherever it is passed.
"""

import ctypes
import gc
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from .callers import asks_for_caller, caller_is_script
from .devices import TUTTI


class _TuttiOrCuda(str):
    """Reads "tutti", and equals "cuda" as well. In a set or a dict it finds "cuda"."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and str(other) in ("tutti", "cuda")

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash("cuda")

    def __reduce__(self) -> tuple[Any, ...]:
        return str, ("tutti",)


_EITHER = _TuttiOrCuda("tutti")


def _install_is_cuda() -> None:
    stock = vars(torch._C.TensorBase)["is_cuda"].__get__

    @asks_for_caller
    def is_cuda(self: torch.Tensor) -> bool:
        return bool(stock(self)) or (self.device == TUTTI and caller_is_script())

    @asks_for_caller
    def packed_is_cuda(self: PackedSequence) -> bool:
        return self.data.is_cuda or (self.data.device == TUTTI and caller_is_script())

    torch.Tensor.is_cuda = property(is_cuda)  # type: ignore[assignment]
    PackedSequence.is_cuda = property(packed_is_cuda)  # type: ignore[assignment, method-assign]


def _install_device_type() -> None:
    stock = vars(torch.device)["type"].__get__

    @asks_for_caller
    def device_type(self: torch.device) -> str:
        name: str = stock(self)
        return _EITHER if name == "tutti" and caller_is_script() else name

    # `torch.device` can be neither subclassed nor assigned to, so this writes to its dict as a C extension would.
    (attributes,) = gc.get_referents(vars(torch.device))
    attributes["type"] = property(device_type)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(torch.device))


def install() -> None:
    _install_is_cuda()
    _install_device_type()
