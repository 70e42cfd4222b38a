"""Times a pool of two one-core machines beside PyTorch's own ways to use two processes, on the same cores and the same
Gloo transport: over the loopback interface, and between network namespaces whose links are limited to 1 Gbit/s."""

import argparse
import contextlib
import importlib
import math
import os
import sys
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import torch
import torch.distributed as dist

import stages
from cluster import TUTTI, Cluster, Loopback, Namespaces, NoNamespaces, answer
from contenders import CONTENDERS, DataParallel, Pipelining, Refused, Tuning
from machine import describe_machine
from report import markdown
from workloads import WORKLOADS

PEERS = {"ddp_fused": "DDP", "fsdp2": "FSDP2", "tensor_parallel": "tensor parallel", "pipelining": "pipelining"}
OURS = {"tutti_stock": "tutti, stock kernels", "tutti": "tutti"}
VARIABLES = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
WARM_UP_STEPS, FEWEST_STEPS = 3, 2
# A peer that splits the batch keeps BatchNorm local, and averages the means of its parts.
TOLERANCE, TOLERANCE_OF_PEERS = 1e-3, 5e-2


class Trainer:
    """One process's part. It keeps the trials of one job, so that they can take turns."""

    def __init__(self) -> None:
        self.name, self.trials = "", {}

    def __call__(self, request: dict[str, Any]) -> dict[str, Any]:
        if request["job"] != self.name:
            self.name, self.trials = request["job"], {}
        is_ours, key = request["contender"] in OURS, repr((request["contender"], request["tuning"]))
        if key not in self.trials:
            contender = CONTENDERS[request["contender"]](int(os.environ.get("RANK", 0)), Path(), request["tuning"])
            if is_ours:
                contender.start()
            job = WORKLOADS[self.name](contender.device)
            contender.adapt(job)
            batches = [contender.share(job.batch(index)) for index in range(WARM_UP_STEPS)]
            self.trials[key] = contender, job, cycle(batches)
        contender, job, batches = self.trials[key]
        # The first step after a pause is slower, and not equally so for all.
        if request["steps"] > 1:
            job.step(*next(batches)).item()
        contender.wait()
        start = time.perf_counter()
        # The losses are kept, so that a lazy device has to compute them all.
        losses = [job.step(*batch) for batch in islice(batches, request["steps"])]
        contender.wait()
        return {
            "milliseconds": 1000 * (time.perf_counter() - start) / len(losses),
            "losses": self.of_whole_batch(contender, torch.tensor([loss.item() for loss in losses])),
            "strategy": importlib.import_module("tutti").stats()["strategy"] if is_ours else None,
        }

    def of_whole_batch(self, contender: object, losses: torch.Tensor) -> list[float]:
        if isinstance(contender, DataParallel | Pipelining):
            dist.all_reduce(losses)
        is_mean = isinstance(contender, DataParallel) and self.name not in stages.SUMMED_LOSSES
        return (losses / (dist.get_world_size() if is_mean else 1)).tolist()


class Pinned(Loopback):
    """Gives each machine a core of its own."""

    def __init__(self, network: Loopback) -> None:
        self.network, self.interface, self.address = network, network.interface, network.address

    def enter(self, rank: int) -> list[str]:
        return [*self.network.enter(rank), "taskset", "--cpu-list", str(sorted(os.sched_getaffinity(0))[rank])]


class Race(contextlib.ExitStack):
    """The processes of all contenders, on one network."""

    def __init__(self, network: Loopback) -> None:
        super().__init__()

        def start(command: list[str], **variables: str) -> Cluster:
            return self.enter_context(Cluster(command, [VARIABLES | variables] * 2, Pinned(network)))

        ours = [*TUTTI, "run", __file__, "--as", "tutti"]
        self.pools = {"tutti": start(ours), "tutti_stock": start(ours, TUTTI_KERNELS="stock")}
        self.peers = start([sys.executable, __file__, "--as", "peer"])

    def run(self, job: str, contender: str, tuning: Tuning, steps: int) -> dict[str, Any]:
        request = {"job": job, "contender": contender, "tuning": tuning, "steps": steps}
        return self.pools[contender].ask(request) if contender in OURS else self.peers.ask(request, ranks=(0, 1))

    def best_tuning(self, job: str, contender: str, expected: list[float]) -> tuple[float, Tuning]:
        """With its milliseconds. Each must give the losses of stock PyTorch in one process."""
        paces = []
        for tuning in CONTENDERS[contender].tunings(job, WORKLOADS[job]("cpu", small=True), False):
            turns = [self.run(job, contender, tuning, 1) for _ in expected]
            losses = [turn["losses"][0] for turn in turns]
            tolerance = TOLERANCE if contender in OURS else TOLERANCE_OF_PEERS
            if not all(math.isclose(*pair, rel_tol=tolerance) for pair in zip(losses, expected, strict=True)):
                sys.exit(f"{contender} had the losses {losses} on {job}, and stock {expected}.")
            paces.append((min(turn["milliseconds"] for turn in turns), tuning))
        return min(paces, key=lambda pace: pace[0])

    def time(self, job: str, rounds: int, seconds: float) -> dict[str, list[dict[str, Any]]]:
        """Each contender's turns."""
        stock, trials = WORKLOADS[job]("cpu"), {}
        expected = [stock.step(*stock.batch(index)).item() for index in range(WARM_UP_STEPS)]
        for contender in PEERS | OURS:
            with contextlib.suppress(Refused):
                pace, tuning = self.best_tuning(job, contender, expected)
                trials[contender] = tuning, max(FEWEST_STEPS, round(1000 * seconds / pace))
        turns = [{name: self.run(job, name, *trial) for name, trial in trials.items()} for _ in range(rounds)]
        return {name: [turn[name] for turn in turns] for name in trials}


def compare(network: Loopback, jobs: list[str], rounds: int, seconds: float) -> None:
    rows, gains = (
        [["job", *PEERS.values(), *OURS.values(), "its plan", "speed-up with stock kernels", "with tutti's"]],
        [],
    )
    with Race(network) as race:
        for job in jobs:
            turns = race.time(job, rounds, seconds)
            times = {name: median(turn["milliseconds"] for turn in own) for name, own in turns.items()}
            gains.append([min(times.get(peer, math.inf) for peer in PEERS) / times[name] for name in OURS])
            cells = [f"{times[name]:.0f}" if name in times else "-" for name in PEERS | OURS]
            rows.append([job, *cells, turns["tutti_stock"][-1]["strategy"], *(f"{gain:.2f}" for gain in gains[-1])])
            print(*rows[-1], file=sys.stderr)
    means = [f"{geometric_mean(column):.2f}" for column in zip(*gains, strict=True)]
    print(markdown([*rows, ["geometric mean", *[""] * (len(rows[0]) - 1 - len(means)), *means]]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="*", choices=WORKLOADS, default=list(WORKLOADS), help="over loopback")
    parser.add_argument("--slow-jobs", nargs="*", choices=WORKLOADS, default=list(WORKLOADS), help="at 1 Gbit/s")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.5, help="of one turn")
    parser.add_argument("--as", dest="role", choices=["tutti", "peer"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.role:
        torch.set_num_threads(1)
        if args.role == "peer":
            # As tutti does for its own: Gloo's thread then doesn't interrupt the one whose core it shares.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            dist.init_process_group("gloo")
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
        return answer(Trainer())
    if len(os.sched_getaffinity(0)) < 2:
        return print("Two machines take two cores, and there is only one.")

    print(f"Milliseconds a step on two one-core machines, as medians of {args.rounds} rounds. On {describe_machine()}.")
    if args.jobs:
        print("\nOver loopback:\n")
        compare(Loopback(), args.jobs, args.rounds, args.seconds)
    if args.slow_jobs:
        try:
            with Namespaces(2, rate="1gbit") as network:
                print("\nOver 1 Gbit/s:\n")
                compare(network, args.slow_jobs, args.rounds, args.seconds)
        except NoNamespaces as error:
            print(f"\nThe slow link is left out, since network namespaces cannot be made: {error}")


if __name__ == "__main__":
    main()
