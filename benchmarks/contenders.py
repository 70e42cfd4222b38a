"""The ways of running a job that the benchmark compares. To add one, write a class and list it in CONTENDERS."""

import importlib
import inspect
import os
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import stages
from machine import take_cores, usable_cores
from workloads import Batch, Job

Tuning = dict[str, Any]
"""Choices that a user would try both ways. The benchmark tries them all, and reports the fastest."""


class Refused(Exception):
    """The contender has no way to run the job."""


def has_module(job: Job, kind: type[nn.Module]) -> bool:
    return any(isinstance(module, kind) for module in job.models.modules())


def best_layout(job: Job) -> Tuning:
    """What PyTorch recommends for convolutions."""
    return {"channels_last": True} if has_module(job, nn.Conv2d) else {}


def fuse_optimizers(job: Job) -> None:
    for optimizer in job.optimizers:
        for group in optimizer.param_groups:
            group["fused"] = True


def join_process_group(backend: str, rank: int, size: int, scratch: Path) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group(backend, init_method=(scratch / "store").as_uri(), rank=rank, world_size=size)


@dataclass
class Stock:
    """Eager PyTorch on all cores or on one GPU. One instance lives in each of the contender's processes."""

    rank: int
    scratch: Path
    tuning: Tuning
    gpus: bool = False

    # Whether its losses are those of the job as written, so that the benchmark can check them.
    exact = True

    @staticmethod
    def count_processes(gpus: bool) -> int:
        return 1

    @classmethod
    def tunings(cls, name: str, job: Job, gpus: bool) -> list[Tuning]:
        return [layout, {}] if (layout := best_layout(job)) else [{}]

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
        if self.tuning.get("channels_last"):
            job.models.to(memory_format=torch.channels_last)

    def share(self, batch: Batch) -> Batch:
        """This process's part of a batch, as a data loader would deliver it."""
        if self.tuning.get("channels_last"):
            return tuple(t.to(memory_format=torch.channels_last) if t.dim() == 4 else t for t in batch)
        return batch

    def wait(self) -> None:
        """Returns when all work so far is done, in every process."""
        if self.gpus:
            torch.cuda.synchronize()

    def pool_peak_bytes(self) -> int | None:
        """The most memory that its tensors have taken, if it counts that itself."""
        return None


class Fused(Stock):
    """Stock PyTorch with `fused=True` given to each optimizer."""

    def adapt(self, job: Job) -> None:
        super().adapt(job)
        fuse_optimizers(job)


class Compiled(Stock):
    """torch.compile over the whole step, so that the loss is compiled with the model."""

    @classmethod
    def tunings(cls, name: str, job: Job, gpus: bool) -> list[Tuning]:
        # Inductor runs convolutions channels-last in any case, and would otherwise convert the weights in each step.
        return [best_layout(job) | {"optimizer": optimizer} for optimizer in ("fused", "compiled")]

    def adapt(self, job: Job) -> None:
        super().adapt(job)
        if self.tuning["optimizer"] == "fused":
            fuse_optimizers(job)
            for optimizer in job.optimizers:
                optimizer.step = torch.compiler.disable(optimizer.step)
        job.step = torch.compile(job.step, dynamic=False)


class Distributed(Stock):
    """Two processes over Gloo, each pinned to half of the cores, or one for each GPU over NCCL.

    They are spared the traffic that the numbers of one device would cost: BatchNorm and the loss stay local.
    """

    exact = False

    @staticmethod
    def count_processes(gpus: bool) -> int:
        return torch.cuda.device_count() if gpus else 2

    def start(self) -> None:
        if self.gpus:
            super().start()
        else:
            take_cores(self.rank, self.processes)
        join_process_group("nccl" if self.gpus else "gloo", self.rank, self.processes, self.scratch)

    def wait(self) -> None:
        super().wait()
        dist.barrier()


class DataParallel(Distributed):
    """Each process takes an equal part of the batch."""

    def share(self, batch: Batch) -> Batch:
        return super().share(tuple(tensor.tensor_split(self.processes)[self.rank].clone() for tensor in batch))


class Ddp(DataParallel):
    def adapt(self, job: Job) -> None:
        super().adapt(job)
        # A step calls the parts one by one, so each is wrapped, and reduces while the next runs backward.
        is_recent = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        local_buffers = {"forward_sync_buffers" if is_recent else "broadcast_buffers": False}
        for name, part in list(job.models.items()):
            job.models[name] = DistributedDataParallel(part, gradient_as_bucket_view=True, **local_buffers)


class FusedDdp(Ddp):
    def adapt(self, job: Job) -> None:
        super().adapt(job)
        fuse_optimizers(job)


class Fsdp(DataParallel):
    """FSDP2 with fused Adams. Gathered weights are kept for the backward pass, which is its faster setting."""

    @classmethod
    def tunings(cls, name: str, job: Job, gpus: bool) -> list[Tuning]:
        units = ["block", "model"] if has_module(job, nn.ModuleList) else ["model"]
        return [best_layout(job) | {"unit": unit} for unit in units]

    def adapt(self, job: Job) -> None:
        """It takes only contiguous weights, so channels-last comes from the images alone."""
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh(torch.device(self.device).type, (self.processes,))
        names = {parameter: name for name, parameter in job.models.named_parameters()}
        blocks = [block for each in job.models.modules() if isinstance(each, nn.ModuleList) for block in each]
        for unit in [*(blocks if self.tuning["unit"] == "block" else []), *job.models.values()]:
            fully_shard(unit, mesh=mesh, reshard_after_forward=False)
        for optimizer in job.optimizers:
            for group in optimizer.param_groups:
                group["params"] = [job.models.get_parameter(names[parameter]) for parameter in group["params"]]
                # The fused SGD does not take sharded tensors.
                group["foreach" if isinstance(optimizer, torch.optim.SGD) else "fused"] = True


class TensorParallel(Distributed):
    """torch.distributed.tensor.parallel, which splits each pair of linear layers by columns and then by rows."""

    PAIRS: ClassVar = {
        "dense_autoencoder": [("encoder.0", "encoder.2"), ("encoder.4", "decoder.0"), ("decoder.2", "decoder.4")],
        "twin_models": [("*.0", "*.2")],
        "wide_autoencoder": [("encoder", "decoder")],
        "shared_head": [("[ab]", "head")],
        "language_model": [("net.layers.*.linear1", "net.layers.*.linear2")],
    }

    @classmethod
    def tunings(cls, name: str, job: Job, gpus: bool) -> list[Tuning]:
        if name not in cls.PAIRS:
            raise Refused("it has no style for convolutions")
        return [{"pairs": cls.PAIRS[name]}]

    def adapt(self, job: Job) -> None:
        from torch.distributed.tensor import DTensor, parallel
        from torch.distributed.tensor.experimental import implicit_replication

        mesh = dist.init_device_mesh(torch.device(self.device).type, (self.processes,))
        names = {parameter: name for name, parameter in job.models.named_parameters()}
        for first, second in self.tuning["pairs"]:
            styles = {first: parallel.ColwiseParallel(), second: parallel.RowwiseParallel()}
            parallel.parallelize_module(job.models, mesh, styles, src_data_rank=None)
        for optimizer in job.optimizers:
            # A fused kernel takes sharded tensors or plain ones, and SGD's takes no sharded ones.
            groups, optimizer.param_groups = optimizer.param_groups, []
            for group, is_sharded in product(groups, (True, False)):
                parameters = [job.models.get_parameter(names[parameter]) for parameter in group["params"]]
                way = "foreach" if is_sharded and isinstance(optimizer, torch.optim.SGD) else "fused"
                if kept := [each for each in parameters if isinstance(each, DTensor) == is_sharded]:
                    optimizer.param_groups.append(group | {"params": kept, way: True})
        job.step = implicit_replication()(job.step)


class Pipelining(Distributed):
    """torch.distributed.pipelining with a stage in each process, and a fused optimizer."""

    @classmethod
    def tunings(cls, name: str, job: Job, gpus: bool) -> list[Tuning]:
        if gpus:
            raise Refused("the benchmark's stages are written for two CPU processes")
        if name in stages.NOT_CHAINS:
            raise Refused(stages.NOT_CHAINS[name])
        return [
            best_layout(job) | {"cut": name, "schedule": schedule, "micro_batches": count}
            for schedule, count in (("1F1B", 4), ("1F1B", 2), ("1F1B", 8), ("GPipe", 4))
            if len(job.batch(0)[0]) % count == 0
        ]

    def adapt(self, job: Job) -> None:
        super().adapt(job)
        fuse_optimizers(job)
        cut = stages.CUTS[self.tuning["cut"]](job.models)
        stages.keep_stage(job, cut, self.rank, self.tuning["schedule"], self.tuning["micro_batches"])


class Tutti(Stock):
    """The job as it is written, on "tutti". The TUTTI_* environment variables apply."""

    device = "tutti"

    @classmethod
    def tunings(cls, name: str, job: Job, gpus: bool) -> list[Tuning]:
        return [{}]

    def start(self) -> None:
        if not self.gpus and "cuda" not in os.environ.get("TUTTI_DEVICES", ""):
            # By default it would take any GPU that it sees.
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        # Imported only here: autograd on plain CUDA tensors fails in a process that has it.
        self.tutti = importlib.import_module("tutti")

    def wait(self) -> None:
        self.tutti.synchronize()

    def pool_peak_bytes(self) -> int:
        return sum(device["peak_bytes"] for device in self.tutti.stats()["devices"])


class TuttiWithStockKernels(Tutti):
    """tutti with only ATen's kernels, which tells what comes from splitting and what from tutti's own kernels."""

    def start(self) -> None:
        os.environ["TUTTI_KERNELS"] = "stock"
        super().start()


class TuttiOnOne(Tutti):
    """tutti with one device: a GPU, or a core that the script shares."""

    def start(self) -> None:
        os.environ["TUTTI_DEVICES"] = "cuda:0" if self.gpus else "1xcpu"
        if not self.gpus:
            take_cores(self.rank, usable_cores())
        super().start()


class TuttiTwice(TuttiOnOne):
    """Two of those at once, which share nothing but the hardware. No split of one job can scale better than they do."""

    @staticmethod
    def count_processes(gpus: bool) -> int:
        return 2

    @classmethod
    def tunings(cls, name: str, job: Job, gpus: bool) -> list[Tuning]:
        if gpus:
            raise Refused("GPUs don't slow each other down as cores do")
        return [{}]


PEERS: dict[str, type[Stock]] = {
    "stock": Stock,
    "fused": Fused,
    "compile": Compiled,
    "ddp": Ddp,
    "ddp_fused": FusedDdp,
    "fsdp2": Fsdp,
    "pipelining": Pipelining,
}
CONTENDERS = PEERS | {
    "tensor_parallel": TensorParallel,
    "tutti": Tutti,
    "tutti_stock": TuttiWithStockKernels,
    "tutti_one": TuttiOnOne,
    "tutti_twice": TuttiTwice,
}
