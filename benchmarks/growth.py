"""How time and memory grow at ten times the depth and at ten times the batch, against how the work grows."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn, optim

from bench import check, positive
from machine import count_flops, describe_machine
from measure import Result, Schedule, Trial, race
from report import markdown
from standard_models import gpt2_of_size
from workloads import Job, descend, mlp

FACTOR = 10


def perceptron(device: str, depth: int = 1, batch: int = 1) -> Job:
    rows, width, layers = 128 * batch, 512, 4 * depth
    torch.manual_seed(0)
    m = nn.ModuleDict({"net": mlp(*[width] * (layers + 1))})
    for layer in m["net"][::2]:
        # With the default, gradients fade to denormals over many layers.
        nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    adam = optim.Adam(m.to(device).parameters(), lr=1e-5)

    def step(x: Tensor) -> Tensor:
        x = x.to(device)
        return descend(F.mse_loss(m["net"](x), x), adam)

    return Job(m, [adam], lambda g: (torch.randn(rows, width, generator=g),), step)


def transformer(device: str, depth: int = 1, batch: int = 1) -> Job:
    return gpt2_of_size(device, rows=4 * batch, vocabulary=256, length=64, width=192, heads=3, depth=2 * depth)


MODELS: dict[str, Callable[..., Job]] = {"MLP": perceptron, "transformer": transformer}
SIZES = {"base": {}, f"{FACTOR}x depth": {"depth": FACTOR}, f"{FACTOR}x batch": {"batch": FACTOR}}
MEASURES: dict[str, Callable[[Result], float | None]] = {
    "ms a step": lambda result: result.median,
    "first step, ms": lambda result: 1000 * result.first_step_seconds,
    "resident growth, MiB": lambda result: (result.peak_bytes - result.imported_bytes) / 2**20,
    "peak_bytes, MiB": lambda result: result.pool_peak_bytes and result.pool_peak_bytes / 2**20,
}


def grown(value: float | None, base: float | None, work: float) -> str:
    return f"{value:.1f} ({value / base / work:.2f})" if value and base else "-"


def rows_for(model: str, contenders: list[str], schedule: Schedule) -> list[list[str]]:
    builds = {size: partial(MODELS[model], **factors) for size, factors in SIZES.items()}
    flops = {size: count_flops(build("cpu")) for size, build in builds.items()}
    results = race({(name, size): [Trial(name, builds[size])] for name in contenders for size in SIZES}, schedule)
    check({f"{model}, {size}": {name: results[name, size] for name in contenders} for size in SIZES})
    rows = []
    for (name, size), result in results.items():
        work = flops[size] / flops["base"]
        cells = [grown(measure(result), measure(results[name, "base"]), work) for measure in MEASURES.values()]
        rows.append([model, name, size, f"{work:.1f}", *cells])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--contenders", nargs="+", choices=["stock", "tutti"], default=["stock", "tutti"])
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--steps", type=positive, default=10, help="in a turn")
    args = parser.parse_args()
    schedule = Schedule(args.rounds, steps=args.steps)
    rows = [row for model in args.models for row in rows_for(model, args.contenders, schedule)]
    print(f"Medians of {args.rounds} rounds, on {describe_machine()}")
    print("In brackets, the growth over the base divided by that of the FLOPs: above 1 is faster than the work.\n")
    print(markdown([["model", "on", "size", "FLOPs / base", *MEASURES], *rows]))


if __name__ == "__main__":
    main()
