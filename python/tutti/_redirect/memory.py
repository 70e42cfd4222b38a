"""The memory figures of `torch.cuda`. Every index reports the whole pool, in the logical bytes of its tensors."""

from typing import Any

import torch

import tutti

from .._device_module import mem_get_info
from .patching import Function, do_nothing, replace_in_cuda


def _stats(device: Any = None) -> dict[str, Any]:
    return torch.accelerator.memory_stats()


def _figure(key: str) -> Function:
    return lambda device=None: _stats().get(key, 0)


_allocated = _figure("allocated_bytes.all.current")
_peak = _figure("allocated_bytes.all.peak")


def _nested_stats(device: Any = None) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in _stats().items():
        *path, leaf = key.split(".")
        level = nested
        for part in path:
            level = level.setdefault(part, {})
        level[leaf] = value
    return nested


def _summary(device: Any = None, abbreviated: bool = False) -> str:
    lines = [f"tutti: tensors hold {_allocated() / 2**20:.1f} MiB, and held {_peak() / 2**20:.1f} MiB at most"]
    for each in tutti.stats()["devices"]:
        lines.append(
            f"  {each['name']}: peak {each['peak_bytes'] / 2**20:.1f} of {each['memory_bytes'] / 2**20:.1f} MiB"
        )
    return "\n".join(lines)


def _reset_peak(device: Any = None) -> None:
    torch.accelerator.reset_peak_memory_stats()


_CALLS: dict[str, Function] = {
    **dict.fromkeys(("memory_allocated", "memory_reserved", "memory_cached", "device_memory_used"), _allocated),
    **dict.fromkeys(("max_memory_allocated", "max_memory_reserved", "max_memory_cached"), _peak),
    **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"), _reset_peak),
    **dict.fromkeys(("reset_accumulated_memory_stats", "ipc_collect", "set_per_process_memory_fraction"), do_nothing),
    "empty_cache": lambda: torch.accelerator.empty_cache(),
    "get_per_process_memory_fraction": lambda device=None: 1.0,
    "mem_get_info": mem_get_info,
    "memory_stats": _stats,
    "memory_stats_as_nested_dict": _nested_stats,
    "memory_summary": _summary,
}


def install() -> None:
    for name, ours in _CALLS.items():
        replace_in_cuda(name, ours)
