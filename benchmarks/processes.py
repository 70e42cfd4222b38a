"""Objects that live in processes of their own, and sleep there between calls."""

import contextlib
import multiprocessing
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

# Long enough for torch.compile with an empty cache.
TIMEOUT_SECONDS = 900
# What every training script loads: the first optimizer imports the second.
PRELOADED = ["torch", "torch._dynamo"]


class Failure(Exception):
    """A process raised, died or hung. The message ends with the line that says why."""


def serve(make: Callable[[int, Path], object], rank: int, scratch: Path, parent: Connection) -> None:
    try:
        served = make(rank, scratch)
        parent.send(None)
        while True:
            method, args = parent.recv()
            parent.send(getattr(served, method)(*args))
    except EOFError:
        return
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        parent.send(Failure(traceback.format_exc() + reason))


class Group:
    """`make(rank, scratch folder)` in each of `count` new processes. After a `Failure` they have all been ended.

    They are forked from a server that has only imported PyTorch, which saves seconds each and starts them all with the
    same memory. With `fork=False` they start from nothing, as is safest for CUDA.
    """

    def __init__(self, make: Callable[[int, Path], object], count: int, fork: bool = True) -> None:
        multiprocessing.set_forkserver_preload(PRELOADED)
        context = multiprocessing.get_context("forkserver" if fork else "spawn")
        self.scratch = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(make, rank, Path(self.scratch.name), theirs), daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)
        self.collect()

    def call(self, method: str, *args: object) -> list[Any]:
        """Calls a method in all the processes at once, and returns what each returned."""
        for pipe in self.pipes:
            # `collect` reports a process that has died.
            with contextlib.suppress(ConnectionError):
                pipe.send((method, args))
        return self.collect()

    def collect(self) -> list[Any]:
        replies = {}
        while waiting := [pipe for pipe in self.pipes if pipe not in replies]:
            ready = wait(waiting, TIMEOUT_SECONDS)
            reply = self.receive(ready[0]) if ready else Failure(f"no answer in {TIMEOUT_SECONDS} s")
            if isinstance(reply, Failure):
                self.close()
                raise reply
            replies[ready[0]] = reply
        return [replies[pipe] for pipe in self.pipes]

    def receive(self, pipe: Connection) -> Any:
        try:
            return pipe.recv()
        except (EOFError, ConnectionError):
            process = self.processes[self.pipes.index(pipe)]
            process.join()
            return Failure(f"a process ended with the status {process.exitcode}")

    def close(self) -> None:
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
        self.scratch.cleanup()
