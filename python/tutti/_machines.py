"""Under torchrun, one process a machine: rank 0 runs the program, and the others serve their devices to it."""

import atexit
import contextlib
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NoReturn

import torch

from . import _C
from ._build_info import VERSION
from ._errors import DeviceError, Error

_c10d: Any = torch.distributed

_NEEDED = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_HIDDEN = (
    *_NEEDED,
    *("LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE"),
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE"),
)
"""A library that saw these would take the script for one rank of many, and start a process group of its own."""
_LEAST_START_SECONDS = 60.0
_POLL_SECONDS = 0.02


def _is_launched() -> bool:
    return all(name in os.environ for name in _NEEDED)


def is_worker() -> bool:
    return _is_launched() and os.environ["RANK"] != "0"


def _patience() -> float:
    """A bad TUTTI_TIMEOUT is reported with the other settings."""
    with contextlib.suppress(ValueError):
        return min(max(_LEAST_START_SECONDS, float(os.environ.get("TUTTI_TIMEOUT", "300"))), 1e8)
    return _LEAST_START_SECONDS


def _until(ready: Callable[[], bool], absent: Callable[[], str]) -> None:
    deadline = time.monotonic() + _patience()
    while not ready():
        if time.monotonic() > deadline:
            raise DeviceError(f"tutti: {absent()} did not join the pool within {_patience():g} s.")
        time.sleep(_POLL_SECONDS)


def _fresh_part_of(store: Any, rank: int, size: int) -> Any:
    """torchrun keeps its store over restarts, and its count of them differs between machines. So rank 0 names a new
    prefix, and gives it to each worker under a key that the worker has just made up."""
    word = uuid.uuid4().hex
    if rank != 0:
        store.set(f"tutti/ask/{rank}", word)
        _until(lambda: store.check([f"tutti/answer/{word}"]), lambda: "node0")
        word = store.get(f"tutti/answer/{word}").decode()
    store.set(f"{word}/versions/{rank}", f"tutti {VERSION} with PyTorch {torch.__version__}")
    absent = set(range(size))

    def have_all_come() -> bool:
        absent.difference_update([peer for peer in absent if store.check([f"{word}/versions/{peer}"])])
        for peer in absent if rank == 0 else ():
            if store.check([f"tutti/ask/{peer}"]):
                store.set(f"tutti/answer/{store.get(f'tutti/ask/{peer}').decode()}", word)
        return not absent

    _until(have_all_come, lambda: ", ".join(f"node{peer}" for peer in sorted(absent)))
    return _c10d.PrefixStore(word, store)


def _compare_versions(store: Any, rank: int, size: int) -> None:
    """Before Gloo connects, since unlike versions of it need not understand each other."""
    versions = [store.get(f"versions/{peer}").decode().partition("+")[0] for peer in range(size)]
    store.set(f"compared/{rank}", "")
    for peer, theirs in enumerate(versions):
        if theirs != versions[0]:
            # The store may end with rank 0.
            _until(lambda: rank != 0 or store.check([f"compared/{each}" for each in range(size)]), lambda: "a node")
            raise DeviceError(
                f"tutti: node{peer} has {theirs}, but node0 has {versions[0]}. "
                "Install the same versions on every machine."
            )


@contextlib.contextmanager
def threads_that_wait_their_turn() -> Iterator[None]:
    """Those that start meanwhile don't interrupt another on its core. Gloo's would, to spin on a lock that it holds."""
    is_ordinary = os.sched_getscheduler(0) == os.SCHED_OTHER

    def schedule(policy: int) -> None:
        with contextlib.suppress(OSError):  # a sandbox may refuse, which costs only speed
            if is_ordinary:
                os.sched_setscheduler(0, policy, os.sched_param(0))

    schedule(os.SCHED_BATCH)
    try:
        yield
    finally:
        schedule(os.SCHED_OTHER)


def _direct_backends(store: Any) -> tuple[str, Callable[[str, int, int, torch.device], Any] | None]:
    """A type of device, and what makes a backend for each device of that type."""
    if not _c10d.is_nccl_available():
        return "cuda", None
    # NCCL waits in the store, which would hold up the heartbeats on a shared connection.
    spare = store.clone()

    def make(name: str, rank: int, size: int, device: torch.device) -> Any:
        options = _c10d.ProcessGroupNCCL.Options()
        # The heartbeats and tutti's own timeout say when to give up.
        options._timeout = timedelta(days=20)
        arguments = [_c10d.PrefixStore(name, spare.clone()), rank, size, options]
        # Newer versions of PyTorch would guess the GPU from the rank, and connect before there is a backend to abort.
        if _c10d.ProcessGroupNCCL is getattr(_c10d, "ProcessGroupNCCL2", None):
            arguments.append(device)
        if hasattr(options, "lazy_init"):
            options.lazy_init = True
        return _c10d.ProcessGroupNCCL(*arguments)

    return "cuda", make


def _join() -> None:
    if os.environ.get("LOCAL_WORLD_SIZE", "1") != "1":
        raise Error("tutti: one process drives all the devices of a machine. Give torchrun --nproc-per-node 1.")
    if os.environ["WORLD_SIZE"] != "1":
        if not (_c10d.is_available() and _c10d.is_gloo_available()):
            raise Error("tutti: this PyTorch was built without Gloo, which a pool of several machines needs.")
        timeout = timedelta(seconds=_patience())
        try:
            store, rank, size = next(_c10d.rendezvous("env://", timeout=timeout))
            store = _fresh_part_of(store, rank, size)
            _compare_versions(store, rank, size)
            with threads_that_wait_their_turn():
                gloo = _c10d.ProcessGroupGloo(_c10d.PrefixStore("gloo", store), rank, size, timeout)
        except Error:
            raise
        except (RuntimeError, ValueError) as error:
            raise DeviceError(
                f"tutti: the machines could not connect: {str(error).splitlines()[0].rstrip('.')}. Check that they "
                "reach each other, and name the network with GLOO_SOCKET_IFNAME."
            ) from None
        _C.join_machines(store, gloo, *_direct_backends(store))
    for name in _HIDDEN:
        os.environ.pop(name, None)


def _end(status: int, message: object = None) -> NoReturn:
    """An orderly exit would wait for a device or a connection that is stuck."""
    if message is not None:
        print(message, file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def serve() -> NoReturn:
    """A worker ends with rank 0's status, so that torchrun restarts all of them or none."""
    try:
        join()
        status = _C.serve()
    except Error as error:
        _end(1, error)
    except KeyboardInterrupt:
        _end(130)
    _end(status, f"tutti: the program on node0 ended with status {status}." if status else None)


def join() -> None:
    """Outside torchrun it does nothing."""
    if _is_launched():
        _C.showing_progress("waiting for the other machines", _join)


@contextlib.contextmanager
def joined() -> Iterator[None]:
    """The workers are dismissed only at exit, since the program's threads and exit handlers may still need them."""
    try:
        join()
    except Error as error:
        raise SystemExit(str(error)) from None
    status = 1
    atexit.register(lambda: _C.dismiss_machines(status))
    try:
        yield
        status = 0
    except SystemExit as ending:
        status = ending.code % 256 if isinstance(ending.code, int) else int(ending.code is not None)
        raise
