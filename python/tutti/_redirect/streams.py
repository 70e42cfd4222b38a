"""CUDA's streams, events and graphs. All streams are one on tutti: ops take effect in the order of their calls."""

from contextlib import nullcontext
from typing import Any, NoReturn

import torch

from .._errors import Error
from .devices import TUTTI, index_of
from .patching import Function, do_nothing, replace, replace_in_cuda


class Stream(torch.Stream):
    def __new__(cls, device: Any = None, priority: int = 0, **kwargs: Any) -> "Stream":
        index_of(device)  # refuses what is not a GPU
        return super().__new__(cls, TUTTI)

    def __init__(self, device: Any = None, priority: int = 0, **kwargs: Any) -> None:
        self.priority = priority

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        pass

    def wait_stream(self, stream: Any) -> None:
        pass


class Event(torch.Event):
    def __new__(cls, *args: Any, **kwargs: Any) -> "Event":
        return super().__new__(cls, TUTTI)

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False, external: bool = False
    ) -> None:
        # `elapsed_time` refuses an instance of a subclass.
        self._plain = torch.Event(TUTTI, enable_timing=enable_timing)

    def record(self, stream: Any = None) -> None:
        self._plain.record()

    def wait(self, stream: Any = None) -> None:
        pass

    def synchronize(self) -> None:
        self._plain.synchronize()

    def elapsed_time(self, end_event: Any) -> float:
        return self._plain.elapsed_time(getattr(end_event, "_plain", end_event))


def _refuse_graph(*args: Any, **kwargs: Any) -> NoReturn:
    raise Error(
        "tutti: a CUDA graph cannot be captured on the pool. Remove torch.cuda.CUDAGraph and torch.cuda.graph, and "
        "call the step where the script calls replay(). tutti reuses the plan of a step that repeats."
    )


_CALLS: dict[str, Function] = {
    "current_stream": lambda device=None: Stream(device),
    "default_stream": lambda device=None: Stream(device),
    "set_stream": do_nothing,
    "stream": lambda stream: nullcontext(),
    "is_current_stream_capturing": lambda: False,
    "make_graphed_callables": lambda callables, *args, **kwargs: callables,
}


def install() -> None:
    for name, ours in _CALLS.items():
        replace_in_cuda(name, ours)
    for module in (torch.cuda, torch.cuda.streams):
        vars(module).update(Stream=Stream, Event=Event)
    replace(torch.cuda.CUDAGraph, "__new__", lambda stock: _refuse_graph)
