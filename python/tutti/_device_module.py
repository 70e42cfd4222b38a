"""`torch.tutti`: what PyTorch expects of the module of any device. The whole pool is device 0."""

from contextlib import AbstractContextManager, nullcontext

import torch

import tutti

from . import _C

_Device = torch.device | str | int | None

default_generator = _C.default_generator()
default_generators = (default_generator,)
_is_in_bad_fork = _C.in_bad_fork

# tutti is the process's accelerator, so PyTorch's generic forms serve.
Event = torch.Event
Stream = torch.Stream
current_stream = default_stream = torch.accelerator.current_stream
set_stream = torch.accelerator.set_stream
empty_cache = torch.accelerator.empty_cache
memory_allocated = torch.accelerator.memory_allocated
max_memory_allocated = torch.accelerator.max_memory_allocated
reset_peak_memory_stats = torch.accelerator.reset_peak_memory_stats
# Activation checkpointing replays the generator only of a device that has this set.
_initialized = True


class device(nullcontext[None]):
    """Selects a device, of which there is only one."""

    def __init__(self, device: _Device) -> None:
        super().__init__()


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: _Device) -> None:
    """Does nothing, since there is one device."""


def stream(stream: torch.Stream | None) -> AbstractContextManager[None]:
    """Does nothing, since all streams are one: ops take effect in the order of their calls."""
    return nullcontext()


def synchronize(device: _Device = None) -> None:
    _C.synchronize()


def mem_get_info(device: _Device = None) -> tuple[int, int]:
    """The pool's free and total bytes. Each tensor counts once, however many devices have a copy."""
    total: int = sum(each["memory_bytes"] for each in tutti.stats()["devices"])
    return max(total - memory_allocated(), 0), total


def manual_seed(seed: int) -> None:
    default_generator.manual_seed(seed)


manual_seed_all = manual_seed


def seed() -> None:
    default_generator.seed()


seed_all = seed


def initial_seed() -> int:
    return default_generator.initial_seed()


def get_rng_state(device: _Device = None) -> torch.Tensor:
    return default_generator.get_state()


def set_rng_state(new_state: torch.Tensor, device: _Device = None) -> None:
    default_generator.set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state()]


def set_rng_state_all(new_states: list[torch.Tensor]) -> None:
    (state,) = new_states
    set_rng_state(state)


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def _lazy_init() -> None:
    """Without this, PyTorch 2.11 never counts the device as initialized, and skips `torch.accelerator.synchronize`."""
