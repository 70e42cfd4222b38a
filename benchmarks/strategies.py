"""Holds the planner to account on the six jobs: `auto` against each forced strategy, and predictions against runs.

The pool is TUTTI_DEVICES, or else the default. The strategies take short turns, and are compared within each round, so
that a slow spell of the machine falls on all of them.
"""

import argparse
import gc
import os
import re
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median

import tutti
from workloads import WORKLOADS

FORCED = ["single", "data", "pipeline", "tensor"]
UNITS = {"ms": 1e-3, "s": 1, "bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
# A job whose step is more than one graph. `explain` describes the last.
GRAPHS_A_STEP = {"shared_head": 2}


class Contender:
    """One job under one strategy, past the steps that plan."""

    def __init__(self, name: str, strategy: str, pins: dict[str, int] | None = None) -> None:
        self.strategy, self.job, self.seconds = strategy, WORKLOADS[name]("tutti"), []
        for part, index in (pins or {}).items():
            tutti.place(self.job.models[part], index)
        self.batch = self.job.batch(0)
        self.run(3)

    def run(self, steps: int) -> None:
        tutti.configure(strategy=self.strategy)
        for _ in range(steps):
            self.job.step(*self.batch)
        tutti.synchronize()

    def take_turn(self) -> None:
        steps = max(1, round(0.25 / self.seconds[-1])) if self.seconds else 2
        start = time.perf_counter()
        self.run(steps)
        self.seconds.append((time.perf_counter() - start) / steps)


def race(contenders: list[Contender], rounds: int) -> None:
    for _ in range(rounds):
        for contender in contenders:
            contender.take_turn()


def times_as_long(one: Contender, other: Contender) -> float:
    return median(ours / theirs for ours, theirs in zip(one.seconds, other.seconds, strict=True))


def predicted(pattern: str, plan: str) -> float:
    return sum(float(number) * UNITS[unit] for number, unit in re.findall(pattern + r"(\S+) (\w+)", plan))


def measure_speeds_afresh() -> None:
    """A shared machine's speed drifts, and it is the model that is on trial."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        tutti.configure(memory="1TB")
        tutti.stats()  # a pool with other settings, so that the next is a new one
        shutil.rmtree(Path(folder, "tutti"))
        tutti.configure(memory=os.environ.get("TUTTI_MEMORY", "auto"))


def row_for(name: str, forced: list[str], rounds: int) -> list[str]:
    gc.collect()
    measure_speeds_afresh()
    auto = Contender(name, "auto")
    tutti.reset_stats()
    auto.run(1)
    plan = tutti.explain()
    memory = predicted(r"\w+:\d+ +\S+ m?s +", plan) / sum(device["peak_bytes"] for device in tutti.stats()["devices"])
    seconds = predicted("Predicted time: ", plan) * GRAPHS_A_STEP.get(name, 1)

    others = [Contender(name, strategy) for strategy in forced]
    race([*others, auto], rounds)
    best = min(others, key=lambda contender: median(contender.seconds))
    ratios = [times_as_long(auto, best), seconds / median(auto.seconds), seconds / min(auto.seconds), memory]
    times = [f"{1000 * median(contender.seconds):.0f}" for contender in [*others, auto]]
    return [name, *times, plan.splitlines()[0].removeprefix("Strategy: "), *(f"{ratio:.2f}" for ratio in ratios)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--strategies", nargs="+", choices=FORCED, default=FORCED)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()

    predictions = ["predicted / median time", "predicted / fastest time", "predicted / measured memory"]
    columns = ["job", *args.strategies, "auto", "auto's plan", "auto / best", *predictions]
    print("ms a step, as medians\n\n| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for name in args.jobs:
        print("| " + " | ".join(row_for(name, args.strategies, args.rounds)) + " |", flush=True)

    if "twin_models" in args.jobs and len(tutti.stats()["devices"]) > 1:
        twins = [Contender("twin_models", "auto", {"left": 0, "right": right}) for right in (0, 1)]
        race(twins, 3 * args.rounds)
        print(f"\ntwin_models, a model pinned to each device, is {times_as_long(*twins):.2f}x as fast as on one.")


if __name__ == "__main__":
    main()
