"""Adapts a module once something else has imported it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

Adapter = Callable[[ModuleType], None]

_adapters: dict[str, list[Adapter]] = {}


class _AdaptingFinder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in _adapters else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_adapt(module: ModuleType) -> None:
            execute(module)
            for adapt in _adapters[name]:
                adapt(module)

        spec.loader.exec_module = execute_and_adapt  # type: ignore[method-assign]
        return spec


def when_imported(name: str, adapt: Adapter) -> None:
    """At once if the module is there already, and otherwise before its importer sees it."""
    if not _adapters:
        sys.meta_path.insert(0, _AdaptingFinder())
    _adapters.setdefault(name, []).append(adapt)
    if name in sys.modules:
        adapt(sys.modules[name])
