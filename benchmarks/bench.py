"""Times the six jobs on tutti and its peers, and prints the milliseconds that a step takes.

Each measurement has fresh processes and the machine to itself. The contenders take turns within a round, so that a
slow spell of the machine falls on all of them.
"""

import argparse
import json
import math
import platform
import re
import statistics
import sys
from dataclasses import asdict
from pathlib import Path

import torch

from contenders import CONTENDERS, usable_cores
from measure import Result, Trial, measure
from workloads import WORKLOADS

# job -> contender -> the result of each round
Results = dict[str, dict[str, list[Result]]]

# Enough for a few seconds on two cores.
STEPS = {"wide_autoencoder": 8, "skip_autoencoder": 5, "language_model": 12}
DEFAULT_STEPS = 50
# Rounding differences grow over the steps. A wrong result is further off than this.
LOSS_TOLERANCE = 1e-2


def run(args: argparse.Namespace) -> Results:
    results: Results = {job: {name: [] for name in args.contenders} for job in args.jobs}
    for round_index in range(args.rounds):
        first = round_index % len(args.contenders)
        for job in args.jobs:
            steps = args.steps or (DEFAULT_STEPS if args.gpus else STEPS.get(job, DEFAULT_STEPS))
            for name in args.contenders[first:] + args.contenders[:first]:
                result = measure(Trial(name, job, args.small, args.warmup, steps, args.gpus))
                results[job][name].append(result)
                progress = f"round {round_index + 1}/{args.rounds}  {job:18} {name:6} {result.milliseconds:8.1f} ms"
                print(progress, file=sys.stderr, flush=True)
    return results


def table(results: Results) -> str:
    """Markdown: each median with its range, then how many times as fast as each peer tutti is."""
    names = list(next(iter(results.values())))
    peers = [name for name in names if name != "tutti"] if "tutti" in names else []
    rows = [["job", *names, *(f"vs {peer}" for peer in peers)]]
    for job, by_contender in results.items():
        times = {name: [result.milliseconds for result in rounds] for name, rounds in by_contender.items()}
        median = {name: statistics.median(times[name]) for name in names}
        cells = [f"{median[name]:.1f} ({min(times[name]):.1f}-{max(times[name]):.1f})" for name in names]
        rows.append([job, *cells, *(f"{median[peer] / median['tutti']:.2f}x" for peer in peers)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def wrong_losses(results: Results) -> list[str]:
    """A time counts only if the contender did the same work as stock PyTorch."""
    complaints = []
    for job, by_contender in results.items():
        if "stock" not in by_contender:
            continue
        expected = by_contender["stock"][0].loss
        for name, rounds in by_contender.items():
            wrong = [r.loss for r in rounds if not math.isclose(r.loss, expected, rel_tol=LOSS_TOLERANCE)]
            if wrong and CONTENDERS[name].exact:
                complaints.append(f"{name} ended {job} with the loss {wrong[0]:g}, and stock with {expected:g}.")
    return complaints


def describe_machine(gpus: bool = False) -> str:
    if gpus:
        return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M)
    processor = model[1] if model else platform.machine()
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{usable_cores()} cores of {processor} ({capability}), PyTorch {torch.__version__}"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be above 0")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for option, names in (("--jobs", list(WORKLOADS)), ("--contenders", list(CONTENDERS))):
        parser.add_argument(option, nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--warmup", type=positive, default=5, help="steps before the clock starts")
    parser.add_argument("--steps", type=positive, help="timed steps; by default a few seconds' worth for each job")
    parser.add_argument("--small", action="store_true", help="tiny models, to try the benchmark itself")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement here")
    parser.add_argument("--gpus", action="store_true", help="stock PyTorch on one GPU, and DDP and tutti on all")
    args = parser.parse_args()
    if args.gpus and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")

    results = run(args)
    print(f"ms a step, as the median (and range) of {args.rounds} rounds, on {describe_machine(args.gpus)}\n")
    print(table(results))
    if args.json:
        args.json.write_text(json.dumps(results, default=asdict, indent=2))
    if complaints := wrong_losses(results):
        sys.exit("\n".join(complaints))


if __name__ == "__main__":
    main()
