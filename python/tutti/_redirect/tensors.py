"""The calls that make or move a tensor, or a generator, on a device that they are given."""

from typing import Any

import torch
from torch.utils import _device

from .devices import TUTTI, is_gpu, translate
from .patching import Function, replace

# Everything whose `device` is a keyword argument. A test holds these against the schemas of ATen's ops.
_FACTORIES: dict[Any, str] = {
    torch: """
        arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_permuted empty_quantized
        empty_strided eye from_file full full_like hamming_window hann_window kaiser_window linspace logspace normal
        ones ones_like rand rand_like randint randint_like randn randn_like randperm range scalar_tensor
        sparse_bsc_tensor sparse_bsr_tensor sparse_compressed_tensor sparse_coo_tensor sparse_csc_tensor
        sparse_csr_tensor tensor tril_indices triu_indices zeros zeros_like
    """,
    torch.fft: "fftfreq rfftfreq",
    torch.nested: "as_nested_tensor nested_tensor",
    torch.Tensor: "new new_empty new_empty_strided new_full new_ones new_tensor new_zeros",
}


def _factory(stock: Function) -> Function:
    def factory(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = translate(kwargs["device"])
        return stock(*args, **kwargs)

    return factory


def _device_first(stock: Function) -> Function:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = translate(kwargs["device"])
        elif args and is_gpu(args[0]):
            return stock(self, TUTTI, *args[1:], **kwargs)
        return stock(self, *args, **kwargs)

    return method


def _cuda(stock: Function) -> Function:
    def cuda(
        self: torch.Tensor,
        device: Any = None,
        non_blocking: bool = False,
        *,
        memory_format: torch.memory_format = torch.preserve_format,
    ) -> torch.Tensor:
        if device is not None and not is_gpu(device):
            raise RuntimeError(f"Invalid device, must be cuda device, but got: {device!r}")
        return self.to(TUTTI, non_blocking=non_blocking, memory_format=memory_format)

    return cuda


def _install_generator() -> None:
    stock: Any = torch.Generator

    class AnyGenerator(type(stock)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, stock) if cls is Generator else type.__instancecheck__(cls, instance)

    class Generator(stock, metaclass=AnyGenerator):  # type: ignore[misc]
        __doc__, __module__, __qualname__ = stock.__doc__, "torch", "Generator"

        def __new__(cls, device: Any = "cpu") -> Any:
            return stock.__new__(stock if cls is Generator else cls, translate(device))

    vars(torch)["Generator"] = Generator


def install() -> None:
    # A default device applies to the stock functions in this set, which is built when it is first asked for.
    _device._device_constructors()
    for owner, names in _FACTORIES.items():
        for name in names.split():
            replace(owner, name, _factory)
    replace(torch.Tensor, "to", _device_first)
    replace(torch.Tensor, "cuda", _cuda)
    # Behind both `torch.set_default_device` and `with torch.device(...)`.
    replace(_device.DeviceContext, "__init__", _device_first)
    _install_generator()
