"""Keeps Inductor, which writes kernels over real memory, away from graphs with tutti's tensors.

Such a graph runs as Dynamo traced it. tutti records its ops like any others, and fuses and splits the whole step.
"""

from functools import wraps
from typing import Any

import torch
from torch.utils._pytree import tree_leaves


def _uses_tutti(module: torch.fx.GraphModule) -> bool:
    values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    return any(isinstance(value, torch.Tensor) and value.device.type == "tutti" for value in values)


def register() -> None:
    # This class lives in `torch` itself, so neither Dynamo nor Inductor is imported here.
    backend: Any = torch._TorchCompileInductorWrapper
    stock = backend.__call__

    @wraps(stock)
    def compile_graph(self: Any, module: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        return module.forward if _uses_tutti(module) else stock(self, module, *args, **kwargs)

    backend.__call__ = compile_graph
