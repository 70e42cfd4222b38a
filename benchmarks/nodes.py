"""Times a pool of two one-core machines beside two-process DDP, on the same cores and the same Gloo transport:
over the loopback interface, and between network namespaces whose links are limited to 1 Gbit/s."""

import argparse
import contextlib
import importlib
import os
import sys
import time
from itertools import cycle, islice, product
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import torch
import torch.distributed as dist

from cluster import TUTTI, Cluster, Loopback, Namespaces, NoNamespaces, answer
from contenders import CONTENDERS
from workloads import WORKLOADS

PEERS = ("ddp", "ddp_fused")
VARIABLES = [{"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}] * 2
WARMUP = 3
FEWEST_STEPS = 2


def time_control(tensors: int, device: int) -> dict[str, Any]:
    """Milliseconds for a launch that adds 1 to each of some tiny tensors on one device: on the clock, and of this
    machine's core."""
    tutti = importlib.import_module("tutti")
    values = [tutti.place(torch.zeros(4), device) for _ in range(tensors)]
    for launches in (WARMUP, 20 + 300 // tensors):
        start, core_start = time.perf_counter(), time.process_time()
        for _ in range(launches):
            torch._foreach_add_(values, 1)
            tutti.synchronize()
    clock, core = time.perf_counter() - start, time.process_time() - core_start
    return {"clock": 1000 * clock / launches, "core": 1000 * core / launches}


class Trainer:
    """One process's part. It keeps the trials of one job, so that they can take turns."""

    def __init__(self) -> None:
        self.name, self.trials = "", {}

    def __call__(self, request: dict[str, Any]) -> dict[str, Any]:
        if "tensors" in request:
            return time_control(**request)
        if request["job"] != self.name:
            self.name, self.trials = request["job"], {}
        key = repr((request["contender"], request["tuning"]))
        if key not in self.trials:
            contender = CONTENDERS[request["contender"]](int(os.environ.get("RANK", 0)), Path(), request["tuning"])
            if request["contender"] == "tutti":
                contender.start()
            job = WORKLOADS[self.name](contender.device)
            contender.adapt(job)
            self.trials[key] = contender, job, [contender.share(job.batch(index)) for index in range(3)]
        contender, job, batches = self.trials[key]
        contender.wait()
        start = time.perf_counter()
        # The losses are kept, so that a lazy device has to compute them all.
        losses = [job.step(*batch) for batch in islice(cycle(batches), request["steps"])]
        contender.wait()
        milliseconds = 1000 * (time.perf_counter() - start) / len(losses)
        strategy = importlib.import_module("tutti").stats()["strategy"] if request["contender"] == "tutti" else None
        return {"milliseconds": milliseconds, "strategy": strategy}


class Pinned(Loopback):
    """Gives each machine a core of its own."""

    def __init__(self, network: Loopback) -> None:
        self.network, self.interface, self.address = network, network.interface, network.address

    def enter(self, rank: int) -> list[str]:
        return [*self.network.enter(rank), "taskset", "--cpu-list", str(sorted(os.sched_getaffinity(0))[rank])]


def spread(times: list[float], digits: int = 0) -> str:
    return f"{median(times):.{digits}f} ({min(times):.{digits}f} to {max(times):.{digits}f})"


def start_pool(network: Loopback) -> Cluster:
    return Cluster([*TUTTI, "run", __file__, "--as", "tutti"], VARIABLES, Pinned(network))


def show_control(rounds: int) -> None:
    print("| Tensors | On | Clock | Rank 0's core |\n" + "|---" * 4 + "|")
    with start_pool(Loopback()) as pool:
        for tensors, device in product((1, 500), (0, 1)):
            turns = [pool.ask({"tensors": tensors, "device": device}) for _ in range(rounds)]
            clock, core = (spread([turn[key] for turn in turns], digits=2) for key in ("clock", "core"))
            print(f"| {tensors} | node{device} | {clock} | {core} |")


def compare(network: Loopback, jobs: list[str], rounds: int, seconds: float) -> None:
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(start_pool(network))
        theirs = stack.enter_context(Cluster([sys.executable, __file__, "--as", "ddp"], VARIABLES, Pinned(network)))

        def run(job: str, contender: str, tuning: dict[str, Any], steps: int) -> dict[str, Any]:
            request = {"job": job, "contender": contender, "tuning": tuning, "steps": steps}
            return ours.ask(request) if contender == "tutti" else theirs.ask(request, ranks=(0, 1))

        print("| Job | DDP | DDP, fused optimizer | tutti | Strategy | Speed-up over the faster |\n" + "|---" * 6 + "|")
        gains = []
        for job in jobs:
            small = WORKLOADS[job]("cpu", small=True)
            trials = [
                (name, each) for name in (*PEERS, "tutti") for each in CONTENDERS[name].tunings(job, small, False)
            ]
            for trial in trials:
                run(job, *trial, WARMUP)
            steps = [max(FEWEST_STEPS, round(1000 * seconds / run(job, *each, 1)["milliseconds"])) for each in trials]
            turns = [[run(job, *each, count) for each, count in zip(trials, steps, strict=True)] for _ in range(rounds)]
            best: dict[str, list[float]] = {}
            for index, (name, _) in enumerate(trials):
                times = [turn[index]["milliseconds"] for turn in turns]
                best[name] = min(best.get(name, times), times, key=median)
            gains.append(min(median(best[name]) for name in PEERS) / median(best["tutti"]))
            cells = [job, *map(spread, best.values()), turns[-1][-1]["strategy"], f"{gains[-1]:.2f}"]
            print(f"| {' | '.join(cells)} |", flush=True)
        if len(gains) > 1:
            print(f"\nGeometric mean: {geometric_mean(gains):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="*", choices=WORKLOADS, default=list(WORKLOADS), help="over loopback")
    parser.add_argument("--slow-jobs", nargs="*", choices=WORKLOADS, default=["wide_autoencoder"], help="at 1 Gbit/s")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="of one turn")
    parser.add_argument("--as", dest="role", choices=["tutti", "ddp"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.role:
        torch.set_num_threads(1)
        if args.role == "ddp":
            # As tutti does for its own: Gloo's thread then doesn't interrupt the one whose core it shares.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            dist.init_process_group("gloo")
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
        return answer(Trainer())
    if len(os.sched_getaffinity(0)) < 2:
        return print("Two machines take two cores, and there is only one.")

    print(f"Milliseconds a step on two one-core machines: the median of {args.rounds} rounds, and their range.")
    if args.jobs:
        print("\nOver loopback:\n")
        compare(Loopback(), args.jobs, args.rounds, args.seconds)
        print("\nA launch that only adds 1 to tiny tensors:\n")
        show_control(args.rounds)
    if args.slow_jobs:
        try:
            with Namespaces(2, rate="1gbit") as network:
                print("\nOver 1 Gbit/s:\n")
                compare(network, args.slow_jobs, args.rounds, args.seconds)
        except NoNamespaces as error:
            print(f"\nThe slow link is left out, since network namespaces cannot be made: {error}")


if __name__ == "__main__":
    main()
