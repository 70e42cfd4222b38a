"""What `tutti.watch` costs: the time of a watched job over that of its twin, which takes turns with it."""

import argparse
import time

import tutti
from workloads import WORKLOADS, Job

BLOCK = 5
"""Steps in one turn. The clock stops only when they have run."""
PHASE = 50
"""Steps before the verdict, and again after it."""


def seconds(job: Job, first: int) -> float:
    batches = [job.batch(index) for index in range(first, first + BLOCK)]
    start = time.perf_counter()
    for batch in batches:
        job.step(*batch)
    tutti.synchronize()
    return time.perf_counter() - start


def ratios(name: str, device: str, watch: bool) -> list[float]:
    """The first ratio includes planning the graphs that `watch` adds."""
    twins = [WORKLOADS[name](device) for _ in range(2)]
    for job in twins:
        seconds(job, 0)
    if watch:
        tutti.watch(twins[1].models)
    results = []
    for phase in range(2):
        totals = [0.0, 0.0]
        for turn, first in enumerate(range(phase * PHASE, (phase + 1) * PHASE, BLOCK)):
            for which in (turn % 2, 1 - turn % 2):
                totals[which] += seconds(twins[which], first)
        results.append(totals[1] / totals[0])
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--device", default="tutti")
    parser.add_argument("--control", action="store_true", help="watch neither twin, which shows the noise")
    args = parser.parse_args()
    print(f"{'job':<20}{f'first {PHASE} steps':>16}{f'next {PHASE}':>10}")
    for name in args.jobs:
        first, later = ratios(name, args.device, not args.control)
        print(f"{name:<20}{first:>16.3f}{later:>10.3f}", flush=True)


if __name__ == "__main__":
    main()
