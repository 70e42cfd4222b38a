"""The ways of running a job that the benchmark compares. To add one, write a class and list it in CONTENDERS."""

import importlib
import math
import os
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from workloads import Batch, Job


def usable_cores() -> int:
    """PyTorch's own choice, less what the affinity mask or a container's quota takes away."""
    cores = min(torch.get_num_threads(), len(os.sched_getaffinity(0)))
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.exists() else ("max", "")
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


@dataclass
class Stock:
    """The job as it is written, on all cores. One instance lives in each of the contender's processes."""

    rank: int
    scratch: Path

    device = "cpu"
    processes = 1
    # Whether its losses are those of the job as written, so that the benchmark can check them.
    exact = True

    def start(self) -> None:
        torch.set_num_threads(max(1, usable_cores() // self.processes))

    def adapt(self, job: Job) -> None:
        """Changes the job as a user of this contender would."""

    def share(self, batch: Batch) -> Batch:
        """This process's part of a batch."""
        return batch

    def wait(self) -> None:
        """Returns when all work so far is done, in every process."""

    def stop(self) -> None:
        """Undoes `start`."""


class Fused(Stock):
    """Stock PyTorch with `fused=True` given to each optimizer."""

    def adapt(self, job: Job) -> None:
        for optimizer in job.optimizers:
            for group in optimizer.param_groups:
                group["fused"] = True


class Ddp(Stock):
    """Two processes over Gloo, each with half of the cores and half of the batch.

    It is spared the traffic that the numbers of one device would cost: BatchNorm and the loss stay local.
    """

    processes = 2
    exact = False

    def start(self) -> None:
        super().start()
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        store = (self.scratch / "store").as_uri()
        dist.init_process_group("gloo", init_method=store, rank=self.rank, world_size=self.processes)

    def adapt(self, job: Job) -> None:
        # A step calls the parts one by one, so each is wrapped, and reduces while the next runs backward.
        for name, part in list(job.models.items()):
            job.models[name] = DistributedDataParallel(part, forward_sync_buffers=False, gradient_as_bucket_view=True)

    def share(self, batch: Batch) -> Batch:
        return tuple(tensor.tensor_split(self.processes)[self.rank] for tensor in batch)

    def wait(self) -> None:
        dist.barrier()

    def stop(self) -> None:
        dist.destroy_process_group()


class Tutti(Stock):
    """The job as it is written, on "tutti". The TUTTI_* environment variables apply."""

    device = "tutti"

    def start(self) -> None:
        # Imported only here, so that no other contender shares a process with it.
        self.tutti = importlib.import_module("tutti")

    def wait(self) -> None:
        self.tutti.synchronize()


CONTENDERS: dict[str, type[Stock]] = {"stock": Stock, "fused": Fused, "ddp": Ddp, "tutti": Tutti}
