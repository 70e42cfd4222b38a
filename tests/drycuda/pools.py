"""Pools of several machines in the dry run, which are joined by PyTorch's own ProcessGroupNCCL.

As a program it is one machine. Rank 0 answers with the functions that follow `start`.
"""

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from cluster import Cluster, answer

SILENT_LINK, ASYNC_ERROR, STUCK_START = 1, 2, 3
"""The values of DRYCUDA_NCCL_FAULT, and of LATER_FAULT, which begins with `BREAK`."""
LIMIT_COPIES, BREAK = signal.SIGUSR1, signal.SIGUSR2
# tutti reads up to this many bytes of indices back to check them.
COPY_LIMIT = 128 << 10


@contextlib.contextmanager
def start(machines: int, gpus: int, last: dict[str, str] | None = None, **variables: object) -> Iterator[Cluster]:
    """`last` has further variables for the last machine. Its `devices` are as `stats()` gives them."""
    shared = {name: str(value) for name, value in variables.items()} | {"DRYCUDA_GPUS": str(gpus), "TUTTI_DEVICES": ""}
    shared |= {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    with Cluster([sys.executable, __file__], [shared] * (machines - 1) + [shared | (last or {})]) as cluster:
        cluster.devices = cluster.ask(["devices"], seconds=900)
        for rank in range(machines):
            cluster.signal(rank, LIMIT_COPIES)
        yield cluster


def devices() -> list[Any]:
    return sys.modules["tutti"].stats()["devices"]


def train(name: str, strategy: str, rows: int, warm_up: int, steps: int = 1, small: bool = False) -> dict[str, Any]:
    """Rank 0's figures for a step whose batch has so many rows."""
    import drycuda
    import tutti
    from gpu_jobs import GPU_JOBS

    job = GPU_JOBS[name]("tutti", small=small)
    tutti.configure(strategy=strategy)
    batch = [tensor[:1].expand(rows, *tensor.shape[1:]).clone() for tensor in job.batch(0)]
    for count in (warm_up, steps):
        tutti.reset_stats()
        drycuda.reset()
        start = time.process_time()
        for _ in range(count):
            job.step(*batch).item()
    stats, counts = tutti.stats(), Counter()
    for counter in drycuda.counters("nccl", "refusal", "communicator"):
        counts[f"{counter.kind}: {counter.name}"] += counter.calls / steps
    tutti.configure(strategy="auto")
    return {
        "plan": tutti.explain().splitlines()[0],
        "plans_built": stats["plans_built"],
        "working": sum(device["flops"] > 0 for device in stats["devices"]),
        "counts": counts,
        "core_seconds": (time.process_time() - start) / steps,
        "control_seconds": stats["control_seconds"] / steps,
        "control_bytes": stats["control_bytes"] / steps,
    }


def communicators() -> int:
    import drycuda

    return sum(counter.calls for counter in drycuda.counters("communicator"))


def main() -> None:
    library = ctypes.CDLL(None)
    signal.signal(LIMIT_COPIES, lambda *_: library.drycuda_set_copy_limit(ctypes.c_uint64(COPY_LIMIT)))
    signal.signal(BREAK, lambda *_: library.drycuda_break_nccl(int(os.environ["LATER_FAULT"])))
    from tutti import _machines

    if _machines.is_worker():
        _machines.serve()
    with _machines.joined():
        answer(lambda request: globals()[request[0]](*request[1:]))


if __name__ == "__main__":
    main()
