"""`torch.cuda.FloatTensor` and its kin, as constructors, in `isinstance`, in `Tensor.type` and as the default type."""

from typing import Any

import torch

from .devices import TUTTI, index_of
from .patching import Function, replace

_KINDS = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")


class _TensorType(type):
    is_cuda, is_sparse, layout = True, False, torch.strided
    dtype: torch.dtype

    def __call__(cls, *args: Any, device: Any = None) -> Any:
        index_of(device)  # refuses what is not a GPU
        if len(args) == 1 and isinstance(args[0], torch.Tensor):
            return args[0].to(TUTTI, cls.dtype)
        # `new` reads its arguments as these constructors do: sizes, a `torch.Size`, or data.
        return torch.empty(0, dtype=cls.dtype, device=TUTTI).new(*args)

    def __instancecheck__(cls, instance: object) -> bool:
        on_tutti = isinstance(instance, torch.Tensor) and instance.device == TUTTI
        return on_tutti and (instance.dtype, instance.layout) == (cls.dtype, cls.layout)  # type: ignore[attr-defined]


_TYPES = {
    f"torch.cuda.{name}": _TensorType(name, (), {"__module__": "torch.cuda", "dtype": getattr(torch, name).dtype})
    for name in (f"{kind}Tensor" for kind in _KINDS)
}


def _cuda_dtype(kind: Any) -> torch.dtype | None:
    """The dtype of a CUDA tensor type or of its name. The type may be the stock one, if it was imported early."""
    name = f"{kind.__module__}.{kind.__name__}" if isinstance(kind, type) else kind
    return _TYPES[name].dtype if isinstance(name, str) and name in _TYPES else None


def _type(stock: Function) -> Function:
    def convert(self: torch.Tensor, dtype: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
        if (on_gpu := _cuda_dtype(dtype)) is not None:
            return self.to(TUTTI, on_gpu, non_blocking, **kwargs)
        return stock(self, dtype, non_blocking, **kwargs)

    return convert


def _set_default_tensor_type(stock: Function) -> Function:
    default_is_cuda = False

    def set_default_tensor_type(kind: Any, /) -> None:
        nonlocal default_is_cuda
        dtype = _cuda_dtype(kind)
        if dtype is None:
            stock(kind)
        else:
            torch.set_default_dtype(dtype)
        if dtype is not None or default_is_cuda:
            torch.set_default_device(None if dtype is None else TUTTI)
        default_is_cuda = dtype is not None

    return set_default_tensor_type


def install() -> None:
    for kind in _TYPES.values():
        setattr(torch.cuda, kind.__name__, kind)
    replace(torch.Tensor, "type", _type)
    replace(torch, "set_default_tensor_type", _set_default_tensor_type)
