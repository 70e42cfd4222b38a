"""Holds the planner to account on the six jobs: `auto` against each forced strategy, and predictions against runs.

The pool is TUTTI_DEVICES, or else the default. The strategies take turns within a round.
"""

import argparse
import gc
import re
import statistics
import time
from dataclasses import dataclass

import tutti
from workloads import WORKLOADS

FORCED = ["single", "data", "pipeline", "tensor"]
UNITS = {"ms": 1e-3, "s": 1, "bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
# A job whose step is more than one graph. `explain` describes the last.
GRAPHS_A_STEP = {"shared_head": 2}


@dataclass
class Measurement:
    seconds: float
    predicted_seconds: float
    peak_bytes: float
    predicted_bytes: float
    plan: str


def measure(name: str, strategy: str, seconds: float, pins: dict[str, int] | None = None) -> Measurement:
    gc.collect()
    tutti.configure(strategy=strategy)
    job = WORKLOADS[name]("tutti")
    for part, index in (pins or {}).items():
        tutti.place(job.models[part], index)
    batch = job.batch(0)
    for _ in range(3):
        job.step(*batch)
    tutti.reset_stats()
    start, steps = time.perf_counter(), 0
    while steps < 2 or time.perf_counter() - start < seconds:
        job.step(*batch)
        steps += 1
    tutti.synchronize()
    elapsed = time.perf_counter() - start

    # Without the batches of later steps, which wait in the queue.
    tutti.reset_stats()
    job.step(*batch)
    plan = tutti.explain()
    (predicted,) = (float(number) * UNITS[unit] for number, unit in re.findall(r"Predicted time: (\S+) (\w+)", plan))
    peaks = [float(number) * UNITS[unit] for number, unit in re.findall(r"\w+:\d+ +\S+ m?s +(\S+) (\w+)", plan)]
    peak = sum(device["peak_bytes"] for device in tutti.stats()["devices"])
    heading = plan.splitlines()[0].removeprefix("Strategy: ")
    return Measurement(elapsed / steps, predicted * GRAPHS_A_STEP.get(name, 1), peak, sum(peaks), heading)


def median_seconds(measurements: list[Measurement]) -> float:
    return statistics.median(each.seconds for each in measurements)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--strategies", nargs="+", choices=FORCED, default=FORCED)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.7, help="for each measurement")
    args = parser.parse_args()

    columns = ["job", *args.strategies, "auto", "auto's plan", "auto / best", "predicted / measured time", "memory"]
    print("ms a step, as medians\n\n| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for name in args.jobs:
        results: dict[str, list[Measurement]] = {strategy: [] for strategy in [*args.strategies, "auto"]}
        for _ in range(args.rounds):
            for strategy, measurements in results.items():
                measurements.append(measure(name, strategy, args.seconds))
        times = {strategy: median_seconds(measurements) for strategy, measurements in results.items()}
        auto = results["auto"][-1]
        ratios = [
            times["auto"] / min(times[strategy] for strategy in args.strategies),
            auto.predicted_seconds / times["auto"],
            auto.predicted_bytes / auto.peak_bytes,
        ]
        cells = [name, *(f"{1000 * each:.1f}" for each in times.values()), auto.plan, *(f"{r:.2f}" for r in ratios)]
        print("| " + " | ".join(cells) + " |", flush=True)

    if "twin_models" in args.jobs and len(tutti.stats()["devices"]) > 1:
        together, apart = [], []
        for _ in range(args.rounds):
            together.append(measure("twin_models", "auto", args.seconds, {"left": 0, "right": 0}))
            apart.append(measure("twin_models", "auto", args.seconds, {"left": 0, "right": 1}))
        ratio = median_seconds(together) / median_seconds(apart)
        print(f"\ntwin_models with a model pinned to each device is {ratio:.2f}x as fast as with both on one.")


if __name__ == "__main__":
    main()
