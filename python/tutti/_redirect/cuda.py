"""The part of `torch.cuda` that describes, selects and seeds GPUs."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

import tutti

from .. import _C, _device_module
from .callers import Caller, asks_for_caller, caller
from .devices import index_of, pool_size, selected, translate, translate_type
from .patching import Function, do_nothing, replace, replace_in_cuda


class _Properties:
    """Every index stands for the whole pool, which is what a script that uses only that index gets."""

    major, minor = 8, 0  # the first with bfloat16, which is what scripts compare it for
    is_integrated = is_multi_gpu_board = 0
    warp_size = 32

    @property
    def name(self) -> str:
        return f"tutti ({', '.join(device['name'] for device in tutti.stats()['devices'])})"

    @property
    def total_memory(self) -> int:
        return _device_module.mem_get_info()[1]

    @property
    def multi_processor_count(self) -> int:
        return pool_size()

    def __repr__(self) -> str:
        return f"CudaDeviceProperties(name={self.name!r}, total_memory={self.total_memory >> 20}MB)"


def _properties(device: Any = None) -> _Properties:
    index_of(device)  # refuses what is not a GPU
    return _Properties()


def _device_count() -> int:
    return pool_size() if caller(2) is Caller.SCRIPT else 1


def _current_device(stock: Function) -> Function:
    @asks_for_caller
    def current_device() -> Any:
        # PyTorch is redirected too while it has no GPU in use, because the guards of compiled code repeat this call.
        return stock() if torch.cuda._initialized and caller() is Caller.PYTORCH else selected.index

    return current_device


def _set_device(device: Any) -> None:
    if not (isinstance(device, int) and device < 0):  # which CUDA ignores too
        selected.index = index_of(device)


class _Device:
    """`torch.cuda.device`"""

    def __init__(self, device: Any) -> None:
        self.idx = device if isinstance(device, int) else index_of(device)

    def __enter__(self) -> None:
        self.prev_idx = selected.index
        _set_device(self.idx)

    def __exit__(self, *exception: object) -> None:
        selected.index = self.prev_idx


class _DeviceOf(_Device):
    """`torch.cuda.device_of`, which has nothing to select, since a tensor does not remember its index."""

    def __init__(self, obj: Any) -> None:
        super().__init__(-1)


def _set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    """The pool has one generator, which takes the first GPU's state."""
    for state in list(new_states)[:1]:
        _device_module.set_rng_state(state)


def _fork_rng(stock: Function) -> Function:
    def fork_rng(*args: Any, **kwargs: Any) -> Any:
        if "device_type" in kwargs:
            kwargs["device_type"] = translate_type(kwargs["device_type"])
        return stock(*args, **kwargs)

    return fork_rng


@contextmanager
def _no_range(*args: Any, **kwargs: Any) -> Iterator[None]:
    yield


def _profiling_the_pool(stock: Function) -> Function:
    """With a real GPU, a profile of CUDA has the pool's lanes anyway."""

    def start(*args: Any, **kwargs: Any) -> None:
        if kwargs.get("use_device") == "cuda" and not getattr(torch._C, "_cuda_getDeviceCount", int)():
            kwargs["use_device"] = "tutti"
        stock(*args, **kwargs)

    return start


_CALLS: dict[str, Function] = {
    "is_available": lambda: True,
    "is_initialized": lambda: True,
    "init": do_nothing,
    "device_count": _device_count,
    "set_device": _set_device,
    "synchronize": lambda device=None: _C.synchronize(),
    "get_device_properties": _properties,
    "get_device_name": lambda device=None: _properties(device).name,
    "get_device_capability": lambda device=None: (_properties(device).major, _Properties.minor),
    "can_device_access_peer": lambda device, peer_device: index_of(device) != index_of(peer_device),
    "is_bf16_supported": _device_module.is_bf16_supported,
    "is_tf32_supported": lambda: True,
    "set_sync_debug_mode": do_nothing,
    "get_sync_debug_mode": lambda: 0,
    "manual_seed": lambda seed: _device_module.manual_seed(int(seed)),
    "manual_seed_all": lambda seed: _device_module.manual_seed(int(seed)),
    "seed": _device_module.seed,
    "seed_all": _device_module.seed,
    "initial_seed": _device_module.initial_seed,
    "get_rng_state": _device_module.get_rng_state,
    "set_rng_state": _device_module.set_rng_state,
    "get_rng_state_all": lambda: [_device_module.get_rng_state() for _ in range(pool_size())],
    "set_rng_state_all": _set_rng_state_all,
}


def install() -> None:
    for name, ours in _CALLS.items():
        replace_in_cuda(name, ours)
    replace(torch.cuda, "current_device", _current_device)
    vars(torch.cuda).update(device=_Device, device_of=_DeviceOf)
    replace(torch.random, "fork_rng", _fork_rng)
    # What `torch.compile` turns `torch.cuda.synchronize` into.
    replace(torch.accelerator, "synchronize", lambda stock: lambda device=None: stock(translate(device)))
    replace(torch.autograd.profiler.profile, "__init__", _profiling_the_pool)
    # Marks for NVIDIA's profilers, which a build of PyTorch without CUDA refuses.
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        replace_in_cuda(name, lambda *args, **kwargs: 0, torch.cuda.nvtx)
    replace_in_cuda("range", _no_range, torch.cuda.nvtx)
    replace_in_cuda("profile", _no_range, torch.cuda.profiler)
    for name in ("start", "stop"):
        replace_in_cuda(name, do_nothing, torch.cuda.profiler)
