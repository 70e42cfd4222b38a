"""Adapts libraries that refuse or overlook every device they have not heard of. None of them is imported here."""

from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef
from torch._library.utils import lookup_op
from torch.utils._pytree import tree_map_only

from ._imports import when_imported

_FLOAT32_VISION_OPS = ("nms", "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d")
_autocast_rules: dict[str, Any] = {}
"""A library for each op. Dropping it takes its rule away."""


def _admit_to_hub_kernels(module: ModuleType) -> None:
    """A pretrained `transformers` model looks for hub kernels in `train()` and `eval()`.

    Once past the list of known devices, it finds none for tutti and keeps its PyTorch code.
    """
    validate, stock = getattr(module, "_validate_device_type", None), getattr(module, "kernelize", None)
    if validate is not None:
        vars(module)["_validate_device_type"] = lambda device: None if device == "tutti" else validate(device)
    if stock is None:
        return

    @wraps(stock)
    def kernelize(model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        # Its caller may go by a `device_map` that says "cuda".
        if any(parameter.device.type == "tutti" for parameter in model.parameters()):
            kwargs["device"] = "tutti"
        return stock(model, *args, **kwargs)

    vars(module)["kernelize"] = kernelize


def _admit_to_flex_attention(module: ModuleType) -> None:
    """Older versions of PyTorch refuse it a device that they don't know."""
    stock = module._validate_device
    vars(module)["_validate_device"] = lambda query, *rest: (
        None if query.device.type == "tutti" else stock(query, *rest)
    )


class _MovingToTutti:
    """A safetensors file that is open on the CPU, or one of its slices. What is read from it goes to tutti."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __enter__(self) -> "_MovingToTutti":
        self._inner.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._inner.__exit__(*exception)

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._inner, name)
        return lambda *args, **kwargs: tree_map_only(
            torch.Tensor, lambda read: read.to("tutti"), method(*args, **kwargs)
        )

    def __getitem__(self, index: Any) -> Any:
        return self._inner[index].to("tutti")

    def get_slice(self, name: str) -> "_MovingToTutti":
        return _MovingToTutti(self._inner.get_slice(name))


def _admit_to_safetensors(module: ModuleType) -> None:
    stock = module.safe_open

    class Opener(type):
        """What stands in for the class is still one, since libraries name it in annotations and type checks."""

        def __call__(cls, filename: Any, framework: str, device: Any = "cpu", **kwargs: Any) -> Any:
            if str(device).partition(":")[0] == "tutti":
                return _MovingToTutti(stock(filename, framework, "cpu", **kwargs))
            return stock(filename, framework, device, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, (stock, _MovingToTutti))

    vars(module)["safe_open"] = Opener("safe_open", (), {"__doc__": stock.__doc__})


def _add_autocast_rule(name: str, kernel: Callable[..., Any]) -> None:
    if name in _autocast_rules:
        _autocast_rules.pop(name)._destroy()
    _autocast_rules[name] = torch.library.Library(name.partition("::")[0], "IMPL")  # type: ignore[no-untyped-call]
    _autocast_rules[name].impl(name, kernel, "AutocastPrivateUse1", allow_override=True)


def _in_float32(op: Any, *args: Any) -> Any:
    """As torchvision has it on CUDA: the op runs in float32, and its results go back to its first operand's dtype."""

    def widened(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor

    def narrowed(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(args[0].dtype) if tensor.is_floating_point() else tensor

    with torch.autocast("tutti", enabled=False):
        return tree_map_only(torch.Tensor, narrowed, op(*tree_map_only(torch.Tensor, widened, args)))


def _give_torchvision_its_autocast_rules(module: ModuleType) -> None:
    for name in _FLOAT32_VISION_OPS:
        if (op := getattr(torch.ops.torchvision, name, None)) is not None:
            _add_autocast_rule(f"torchvision::{name}", partial(_in_float32, op))


def _with_operands_cast(op: Any, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Any:
    def cast(tensor: torch.Tensor) -> torch.Tensor:
        is_eligible = tensor.device.type == "tutti" and tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if is_eligible else tensor

    with torch.autocast("tutti", enabled=False):
        return op(*tree_map_only(torch.Tensor, cast, args), **kwargs)


def _also_for_tutti(stock: Callable[..., Any]) -> Callable[..., Any]:
    """An op that is given an autocast rule for CUDA gets it for tutti too."""

    @wraps(stock)
    def register_autocast(op: Any, device_type: str, cast_inputs: torch.dtype, **kwargs: Any) -> Any:
        result = stock(op, device_type, cast_inputs, **kwargs)
        if device_type == "cuda":
            name = op if isinstance(op, str) else op._qualname if isinstance(op, CustomOpDef) else op.name()
            _add_autocast_rule(name, partial(_with_operands_cast, lookup_op(name), cast_inputs))
        return result

    return register_autocast


def register() -> None:
    torch.library.register_autocast = _also_for_tutti(torch.library.register_autocast)
    CustomOpDef.register_autocast = _also_for_tutti(CustomOpDef.register_autocast)  # type: ignore[method-assign]
    for name in ("kernels.layer.kernelize", "kernels._internals.layer.kernelize"):
        when_imported(name, _admit_to_hub_kernels)
    for name in ("safetensors", "safetensors.torch"):
        when_imported(name, _admit_to_safetensors)
    when_imported("torch.nn.attention.flex_attention", _admit_to_flex_attention)
    when_imported("torchvision", _give_torchvision_its_autocast_rules)
