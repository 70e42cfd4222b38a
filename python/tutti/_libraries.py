"""Adapts libraries that refuse every device they have not heard of. None of them is imported here."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType


def _admit_to_hub_kernels(module: ModuleType) -> None:
    """A pretrained `transformers` model looks for hub kernels in `train()` and `eval()`.

    Once past the list of known devices, it finds none for tutti and keeps its PyTorch code.
    """
    validate = getattr(module, "_validate_device_type", None)
    if validate is not None:
        vars(module)["_validate_device_type"] = lambda device: None if device == "tutti" else validate(device)


_ADAPTERS: dict[str, Callable[[ModuleType], None]] = {
    "kernels.layer.kernelize": _admit_to_hub_kernels,
    "kernels._internals.layer.kernelize": _admit_to_hub_kernels,
}


class _AdaptingFinder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in _ADAPTERS else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_adapt(module: ModuleType) -> None:
            execute(module)
            _ADAPTERS[name](module)

        spec.loader.exec_module = execute_and_adapt  # type: ignore[method-assign]
        return spec


def register() -> None:
    for name, adapt in _ADAPTERS.items():
        if name in sys.modules:
            adapt(sys.modules[name])
    sys.meta_path.insert(0, _AdaptingFinder())
