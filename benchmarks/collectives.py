"""Times Gloo's collectives beside the direct sends from which tutti builds its own, on the loopback interface."""

import argparse
import os
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from cluster import Cluster, answer
from report import markdown

SIZES = {"64 KiB": 1 << 16, "1 MiB": 1 << 20, "16 MiB": 1 << 24}
CALLS = 8


def exchange(sent: list[Tensor], received: list[Tensor]) -> None:
    others = [rank for rank in range(dist.get_world_size()) if rank != dist.get_rank()]
    works = [dist.irecv(received[rank], rank) for rank in others] + [dist.isend(sent[rank], rank) for rank in others]
    for work in works:
        work.wait()


def scatter_directly(whole: Tensor) -> Tensor:
    shards = list(whole)
    parts = list(torch.empty_like(whole))
    exchange(shards, parts)
    parts[dist.get_rank()] = shards[dist.get_rank()]
    return sum(parts[1:], parts[0])


def scatter_by_gloo(whole: Tensor) -> Tensor:
    shard = torch.empty_like(whole[0])
    dist.reduce_scatter(shard, list(whole))
    return shard


def reduce_directly(whole: Tensor) -> Tensor:
    shard = whole[dist.get_rank()].copy_(scatter_directly(whole))
    exchange([shard] * len(whole), list(whole))
    return whole


def reduce_by_gloo(whole: Tensor) -> Tensor:
    dist.all_reduce(whole)
    return whole


def gather_directly(whole: Tensor) -> Tensor:
    exchange([whole[dist.get_rank()]] * len(whole), list(whole))
    return whole


def gather_by_gloo(whole: Tensor) -> Tensor:
    dist.all_gather(list(whole), whole[dist.get_rank()].clone())
    return whole


def swap_directly(whole: Tensor) -> Tensor:
    swapped = torch.empty_like(whole)
    exchange(list(whole), list(swapped))
    swapped[dist.get_rank()] = whole[dist.get_rank()]
    return swapped


def swap_by_gloo(whole: Tensor) -> Tensor:
    swapped = torch.empty_like(whole)
    dist.all_to_all_single(swapped, whole)
    return swapped


Way = Callable[[Tensor], Tensor]
COLLECTIVES: dict[str, tuple[Way, Way]] = {
    "all-gather": (gather_directly, gather_by_gloo),
    "all-to-all": (swap_directly, swap_by_gloo),
    "reduce-scatter": (scatter_directly, scatter_by_gloo),
    "all-reduce": (reduce_directly, reduce_by_gloo),
}


def time_both(request: dict[str, Any]) -> list[float]:
    """Milliseconds for the direct sends and for the collective, which must agree."""
    count = dist.get_world_size()
    whole = torch.rand(count, request["bytes"] // 4 // count)
    ways = COLLECTIVES[request["collective"]]
    torch.testing.assert_close(*(way(whole.clone()) for way in ways))
    times = []
    for way in ways:
        dist.barrier()
        start = time.perf_counter()
        for _ in range(CALLS):
            way(whole)
        dist.barrier()
        times.append(1000 * (time.perf_counter() - start) / CALLS)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        torch.set_num_threads(1)
        # As in a pool.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        dist.init_process_group("gloo")
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
        return answer(time_both)

    rows = [["processes", "collective", *SIZES]]
    for count in (2, 3):
        with Cluster([sys.executable, __file__, "--serve"], [{}] * count) as cluster:
            for collective in COLLECTIVES:
                rows.append([str(count), collective])
                for size in SIZES.values():
                    request = {"collective": collective, "bytes": size}
                    turns = [cluster.ask(request, range(count)) for _ in range(args.rounds)]
                    rows[-1].append(" / ".join(f"{median(times):.1f}" for times in zip(*turns, strict=True)))
    print("Milliseconds, as direct sends / Gloo's collective\n")
    print(markdown(rows))


if __name__ == "__main__":
    main()
