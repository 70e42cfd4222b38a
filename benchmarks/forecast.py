"""Predicts how the six jobs scale on GPUs that this machine need not have, with the planner's simulator.

Each job's step really runs here, at a batch that would keep a GPU busy, and its graphs are planned for imagined pools.
"""

import argparse
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

import torch

import tutti
from report import markdown
from workloads import WORKLOADS, Job

COUNTS = (2, 4, 8)
# How many times its usual batch each job takes, for about half a teraFLOP a step.
BATCH_FACTORS = {
    "dense_autoencoder": 128,
    "twin_models": 64,
    "wide_autoencoder": 16,
    "shared_head": 128,
    "skip_autoencoder": 8,
    "language_model": 16,
}
# In bytes a second and for one direction: PCIe 4.0 x16, and an A100's NVLink.
LINKS = {"PCIe": 32e9, "NVLink": 300e9}
# Plain data parallelism can hide its all-reduce behind this share of a step, the backward pass.
OVERLAP = 2 / 3
# DDP's default sizes for its first bucket of gradients and for the others.
FIRST_BUCKET, BUCKET = 1 << 20, 25 << 20


@dataclass(frozen=True)
class Pool:
    """The published figures of a 40 GB A100 in float32, and a usual time for launching a kernel."""

    devices: int = 1
    memory_bytes: int = 40 * 10**9
    flops: float = 19.5e12
    memory_rate: float = 1555e9
    link_rate: float = LINKS["PCIe"]
    upload_rate: float = LINKS["PCIe"]
    launch_seconds: float = 6e-6
    hardware: str = ""
    """A value of TUTTI_ASSUME, whose figures then replace the rates."""
    strategy: str = "auto"


class Prediction(NamedTuple):
    seconds: float
    plan: str
    busy_seconds: float
    peak_bytes: int
    plan_seconds: float


def predict(job: Job, factor: int, pools: list[Pool]) -> list[Prediction]:
    """Of a step, for each pool."""
    batch = [torch.cat([tensor] * factor) for tensor in job.batch(0)]
    losses = []
    found = tutti._C.forecast(lambda: losses.append(job.step(*batch)), [astuple(pool) for pool in pools])
    return [Prediction(*each) for each in found]


def buckets_of(job: Job) -> list[int]:
    """The bytes in each of DDP's buckets, which fill from the last layer to the first."""
    parameters = [p for each in job.optimizers for group in each.param_groups for p in group["params"]]
    buckets = [0]
    for parameter in reversed(parameters):
        if buckets[-1] >= (BUCKET if len(buckets) > 1 else FIRST_BUCKET):
            buckets.append(0)
        buckets[-1] += parameter.nbytes
    return buckets


def plain_seconds(share_seconds: float, buckets: list[int], pool: Pool) -> float:
    """Each GPU takes a step on its share of the batch, beside ring all-reduces that have no latency.

    The last bucket is full only when the backward pass is over, so nothing hides it.
    """
    rings = [2 * (pool.devices - 1) / pool.devices * size / pool.link_rate for size in buckets]
    return share_seconds + max(rings[-1], sum(rings) - OVERLAP * share_seconds)


def rows_for(name: str, small: bool) -> list[list[str]]:
    job, factor = WORKLOADS[name]("tutti", small), BATCH_FACTORS[name]
    # The first step makes the optimizer's state.
    job.step(*job.batch(0))
    pools = {(link, n): replace(Pool(), devices=n, link_rate=rate) for link, rate in LINKS.items() for n in COUNTS}
    (alone, *_), *others = predict(job, factor, [Pool(), *pools.values()])
    ours = dict(zip(pools, others, strict=True))
    shares = {n: predict(job, factor // n, [Pool()])[0][0] for n in COUNTS}

    def cell(link: str, n: int) -> str:
        plain = plain_seconds(shares[n], buckets_of(job), pools[link, n])
        return f"{alone / ours[link, n][0]:.1f} / {alone / plain:.1f}"

    first = [f"`{name}`", str(factor * len(job.batch(0)[0])), f"{1000 * alone:.0f}"]
    return [[*first, link, *(cell(link, n) for n in COUNTS), ours[link, COUNTS[-1]][1]] for link in LINKS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS), metavar="NAME")
    parser.add_argument("--small", action="store_true", help="tiny models, to try this script itself")
    args = parser.parse_args()
    header = ["job", "batch", "ms on one", "link", *(f"{n} GPUs" for n in COUNTS), f"plan on {COUNTS[-1]}"]
    rows = [row for name in args.jobs for row in rows_for(name, args.small)]
    print("A PREDICTION for A100s, not a measurement: the speed-up over one GPU, as tutti / plain data parallelism\n")
    print(markdown([header, *rows]))


if __name__ == "__main__":
    main()
