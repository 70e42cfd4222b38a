"""Times the six jobs, ResNet-18 and a small GPT-2 on tutti and its peers.

Each contender has processes of its own, and the machine to itself in its turn. They all take a turn in each round, so
that a slow spell of the machine falls on all of them.
"""

import argparse
import math
import sys
from functools import partial
from pathlib import Path

import torch

import report
from contenders import CONTENDERS, PEERS, Refused
from machine import count_flops, describe_machine, measure_fma_peak
from measure import Result, Schedule, Trial, race
from standard_models import JOBS

# Rounding differences grow over the steps. A wrong result is further off than this.
LOSS_TOLERANCE = 1e-2
# A turn of small models, or on GPUs. A second's worth would let rounding grow beyond the tolerance.
QUICK_STEPS = 20


def run_job(job: str, args: argparse.Namespace) -> dict[str, Result]:
    build, sample = partial(JOBS[job], small=args.small), JOBS[job]("cpu", small=True)
    trials, results = {}, {}
    for name in args.contenders:
        try:
            tunings = CONTENDERS[name].tunings(job, sample, args.gpus)
            trials[name] = [Trial(name, build, tuning, args.gpus) for tuning in tunings[: args.tunings]]
        except Refused as reason:
            results[name] = Result(refusal=str(reason))
    steps = args.steps or (QUICK_STEPS if args.small or args.gpus else None)
    results |= race(trials, Schedule(args.rounds, args.warmup, args.seconds, steps))
    return {name: results[name] for name in args.contenders}


def complaints(results: report.Results) -> list[str]:
    """A time counts only if the contender did the same work as stock PyTorch. Only the other peers may fail."""
    found = []
    for job, by_contender in results.items():
        expected = by_contender["stock"].losses if "stock" in by_contender else []
        for name, result in by_contender.items():
            if result.failure and (name == "stock" or name not in PEERS):
                found.append(f"{name} failed on {job}: {result.failure}")
            pairs = zip(result.losses, expected, strict=False) if CONTENDERS[name].exact else ()
            if wrong := [pair for pair in pairs if not math.isclose(*pair, rel_tol=LOSS_TOLERANCE)]:
                found.append(
                    f"{name} ended a round of {job} with the loss {wrong[0][0]:g}, and stock with {wrong[0][1]:g}."
                )
    return found


def check(results: report.Results) -> None:
    if found := complaints(results):
        sys.exit("\n".join(found))


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be above 0")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for option, names in (("--jobs", list(JOBS)), ("--contenders", list(CONTENDERS))):
        parser.add_argument(option, nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    parser.add_argument("--rounds", type=positive, default=Schedule.rounds)
    parser.add_argument("--warmup", type=positive, default=Schedule.warmup, help="untimed steps after the first")
    parser.add_argument("--seconds", type=float, default=Schedule.seconds, help="of the first contender's turn")
    parser.add_argument("--steps", type=positive, help="in a turn, instead of --seconds")
    parser.add_argument("--tunings", type=positive, help="try only this many of each peer's; by default all")
    parser.add_argument("--small", action="store_true", help="tiny models, to try the benchmark itself")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement here, for report.py")
    parser.add_argument("--gpus", action="store_true", help="stock PyTorch on one GPU, and DDP and tutti on all")
    args = parser.parse_args()
    if args.gpus and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")

    run = report.Run(describe_machine(args.gpus))
    for job in args.jobs:
        # Before each job, because a shared machine is not always at its best.
        if not args.gpus and (peak := measure_fma_peak()):
            run.fma_peak = max(peak, run.fma_peak or 0)
        run.flops[job] = count_flops(JOBS[job]("cpu", args.small))
        run.results[job] = run_job(job, args)
        times = (f"{name} {report.cell(each, report.step_time)}" for name, each in run.results[job].items())
        print(f"{job}: {', '.join(times)}", file=sys.stderr, flush=True)
        if args.json:
            run.save(args.json)
    print(report.render(run))
    check(run.results)


if __name__ == "__main__":
    main()
