"""The ways of running a job that the benchmark compares. To add one, write a class and list it in CONTENDERS."""

import importlib
import inspect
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
    """The job as it is written, on all cores or on one GPU. One instance lives in each of the contender's processes."""

    rank: int
    scratch: Path
    gpus: bool = False

    # Whether its losses are those of the job as written, so that the benchmark can check them.
    exact = True

    @staticmethod
    def count_processes(gpus: bool) -> int:
        return 1

    @property
    def processes(self) -> int:
        return self.count_processes(self.gpus)

    @property
    def device(self) -> str:
        return f"cuda:{self.rank}" if self.gpus else "cpu"

    def start(self) -> None:
        torch.set_num_threads(max(1, usable_cores() // self.processes))
        if self.gpus:
            torch.cuda.set_device(self.rank)

    def adapt(self, job: Job) -> None:
        """Changes the job as a user of this contender would."""

    def share(self, batch: Batch) -> Batch:
        """This process's part of a batch."""
        return batch

    def wait(self) -> None:
        """Returns when all work so far is done, in every process."""
        if self.gpus:
            torch.cuda.synchronize()

    def stop(self) -> None:
        """Undoes `start`."""


class Fused(Stock):
    """Stock PyTorch with `fused=True` given to each optimizer."""

    def adapt(self, job: Job) -> None:
        for optimizer in job.optimizers:
            for group in optimizer.param_groups:
                group["fused"] = True


class Ddp(Stock):
    """Two processes over Gloo, each with half of the cores and half of the batch, or one for each GPU over NCCL.

    It is spared the traffic that the numbers of one device would cost: BatchNorm and the loss stay local.
    """

    exact = False

    @staticmethod
    def count_processes(gpus: bool) -> int:
        return torch.cuda.device_count() if gpus else 2

    def start(self) -> None:
        super().start()
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        backend = "nccl" if self.gpus else "gloo"
        store = (self.scratch / "store").as_uri()
        dist.init_process_group(backend, init_method=store, rank=self.rank, world_size=self.processes)

    def adapt(self, job: Job) -> None:
        # A step calls the parts one by one, so each is wrapped, and reduces while the next runs backward.
        is_recent = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        local_buffers = {"forward_sync_buffers" if is_recent else "broadcast_buffers": False}
        for name, part in list(job.models.items()):
            job.models[name] = DistributedDataParallel(part, gradient_as_bucket_view=True, **local_buffers)

    def share(self, batch: Batch) -> Batch:
        return tuple(tensor.tensor_split(self.processes)[self.rank] for tensor in batch)

    def wait(self) -> None:
        super().wait()
        dist.barrier()

    def stop(self) -> None:
        dist.destroy_process_group()


class Tutti(Stock):
    """The job as it is written, on "tutti". The TUTTI_* environment variables apply."""

    device = "tutti"

    def start(self) -> None:
        if "TUTTI_DEVICES" not in os.environ and not self.gpus:
            # By default it would take any GPU that it sees.
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        # Imported only here: autograd on plain CUDA tensors fails in a process that has it.
        self.tutti = importlib.import_module("tutti")

    def wait(self) -> None:
        self.tutti.synchronize()


CONTENDERS: dict[str, type[Stock]] = {"stock": Stock, "fused": Fused, "ddp": Ddp, "tutti": Tutti}
