"""Times a 16-layer MLP as a pipeline on two devices: tutti's, and each schedule of torch.distributed.pipelining.

The two take turns, in fresh processes. Each of the peer's two has half of the cores and a fused optimizer.
"""

import argparse
import json
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
import torch.nn.functional as F
from torch import nn

from contenders import join_process_group
from machine import take_cores
from stages import make_schedule
from workloads import descend, mlp

LAYERS = 16
# For each schedule, the stages that each of the two ranks holds.
SCHEDULES = {
    "GPipe": [[0], [1]],
    "1F1B": [[0], [1]],
    "Interleaved1F1B": [[0, 2], [1, 3]],
    "InterleavedZeroBubble": [[0, 2], [1, 3]],
    "ZBVZeroBubble": [[0, 3], [1, 2]],
}


def build(args: argparse.Namespace) -> tuple[nn.Sequential, torch.Tensor, torch.Tensor]:
    torch.manual_seed(0)
    model = mlp(*[args.width] * (LAYERS + 1))
    for layer in model[::2]:
        # With the default, gradients fade to denormals over this many layers.
        nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return model, torch.randn(args.rows, args.width), torch.randn(args.rows, args.width)


def timed(step: Callable[[], object], wait: Callable[[], object], steps: int) -> float:
    """Milliseconds a step."""
    wait()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    wait()
    return 1000 * (time.perf_counter() - start) / steps


def run_tutti(rank: int, args: argparse.Namespace, scratch: Path) -> None:
    import tutti

    tutti.configure(devices="2xcpu", strategy="pipeline")
    model, x, y = build(args)
    adam = torch.optim.Adam(model.to("tutti").parameters(), lr=1e-5)

    def step() -> torch.Tensor:
        return descend(F.mse_loss(model(x.to("tutti")), y.to("tutti")), adam)

    loss = [step() for _ in range(3)][-1].item()
    tutti.reset_stats()
    milliseconds = timed(step, tutti.synchronize, args.steps)
    busy = min(device["busy_seconds"] for device in tutti.stats()["devices"]) / (milliseconds * args.steps / 1000)
    name = "tutti: " + tutti.explain().splitlines()[0].removeprefix("Strategy: ")
    (scratch / "results").write_text(json.dumps({name: {"milliseconds": milliseconds, "loss": loss, "busy": busy}}))


def time_schedule(rank: int, args: argparse.Namespace, name: str, micro_batches: int) -> dict[str, float]:
    model, x, y = build(args)
    own, count = SCHEDULES[name][rank], 2 * len(SCHEDULES[name][rank])
    length = 2 * LAYERS // count
    parts = {index: model[index * length : (index + 1) * length] for index in own}
    schedule = make_schedule(name, parts, count, micro_batches, F.mse_loss)
    adam = torch.optim.Adam(nn.ModuleList(parts.values()).parameters(), lr=1e-5, fused=True)
    losses: list[torch.Tensor] = []

    def step() -> None:
        adam.zero_grad()
        schedule.step(*([x] if 0 in own else []), **({"target": y, "losses": losses} if count - 1 in own else {}))
        adam.step()

    for _ in range(3):
        step()
    loss = torch.stack(losses).mean().detach() if losses else torch.zeros(())
    dist.all_reduce(loss)
    return {"milliseconds": timed(step, dist.barrier, args.steps), "loss": loss.item()}


def run_peer(rank: int, args: argparse.Namespace, scratch: Path) -> None:
    take_cores(rank, 2)
    join_process_group("gloo", rank, 2, scratch)
    results = {f"{name}, {count} micro-batches": time_schedule(rank, args, name, count) for name, count in args.peers}
    if rank == 0:
        (scratch / "results").write_text(json.dumps(results))
    dist.destroy_process_group()


def in_processes(function: Callable[..., None], count: int, args: argparse.Namespace) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(function, (args, Path(folder)), nprocs=count)
        return json.loads((Path(folder) / "results").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in (("--rounds", 3), ("--steps", 4), ("--rows", 512), ("--width", 1024)):
        parser.add_argument(option, type=int, default=default)
    args = parser.parse_args()

    args.peers = [(name, count) for name in SCHEDULES for count in (2, 4, 8) if count >= 2 * len(SCHEDULES[name][0])]
    rounds: dict[str, list[dict[str, float]]] = {}
    for _ in range(args.rounds):
        for name, result in (in_processes(run_peer, 2, args) | in_processes(run_tutti, 1, args)).items():
            rounds.setdefault(name, []).append(result)
        # Only the three fastest schedules go on to later rounds.
        args.peers = sorted(args.peers, key=lambda p: rounds[f"{p[0]}, {p[1]} micro-batches"][0]["milliseconds"])[:3]

    median = {name: statistics.median(each["milliseconds"] for each in results) for name, results in rounds.items()}
    print("| pipeline | ms a step (range) |\n|---|---|")
    for name in sorted(median, key=median.__getitem__):
        times = [each["milliseconds"] for each in rounds[name]]
        print(f"| {name} | {median[name]:.0f} ({min(times):.0f}-{max(times):.0f}) |")
    (ours,) = (name for name in rounds if name.startswith("tutti"))
    busy = statistics.median(each["busy"] for each in rounds[ours])
    best = min(time for name, time in median.items() if name != ours)
    print(f"\ntutti is {best / median[ours]:.2f}x the best schedule, and its idlest device is {busy:.0%} busy.")
    losses = [results[0]["loss"] for results in rounds.values()]
    if not math.isclose(min(losses), max(losses), rel_tol=1e-3):
        sys.exit(f"The losses differ, from {min(losses)} to {max(losses)}.")


if __name__ == "__main__":
    main()
