"""Steps that are short, change their shape, or touch a few rows of a large table, beside stock PyTorch."""

import argparse
import itertools
import random
import time
from collections.abc import Callable
from functools import cache, partial
from multiprocessing import get_context
from statistics import median

import torch
import torch.nn.functional as F
from torch import nn, optim

import tutti  # noqa: F401 - registers the device
from bench import positive
from machine import describe_machine
from report import markdown
from workloads import descend

Step = Callable[[], object]


def recurrent(device: str, kind: type[nn.GRU | nn.LSTM], width: int, lengths: range) -> Step:
    model = kind(width, width).to(device)
    adam, choice = optim.Adam(model.parameters()), random.Random(0).choice
    return lambda: descend(model(torch.randn(choice(lengths), 8, width).to(device))[0].square().mean(), adam).item()


def acting(device: str) -> Step:
    policy = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 4)).to(device).requires_grad_(False)
    return lambda: torch.distributions.Categorical(logits=policy(torch.randn(4, 8).to(device))).sample().cpu()


def decoding(device: str, rows: int) -> Step:
    """Every step attends over one more position of a cache, so its shape is new."""
    cache, query = torch.zeros(4, 4, rows // 16, 32, device=device), torch.ones(4, 4, 1, 32, device=device)
    positions = itertools.count()

    def step() -> float:
        end = next(positions) % cache.size(2) + 1
        cache[:, :, end - 1 : end] = query
        return F.scaled_dot_product_attention(query, cache[:, :, :end], cache[:, :, :end]).sum().item()

    return step


def looking_up(device: str, rows: int) -> Step:
    table = torch.ones(rows, 256).to(device)
    return lambda: table[torch.randint(rows, (32,)).to(device)].sum().item()


def training_on_rows(device: str, rows: int) -> Step:
    table, model = torch.ones(rows, 256).to(device), nn.Linear(256, 8).to(device)
    sgd = optim.SGD(model.parameters(), 1e-4)
    return lambda: descend(model(table[torch.randint(rows, (32,)).to(device)]).square().mean(), sgd).item()


def writing_rows(device: str, rows: int) -> Step:
    table, values = torch.zeros(rows, 256, device=device), torch.ones(64, 256, device=device)

    def step() -> float:
        table[torch.randint(rows, (64,)).to(device)] = values
        return table[0, 0].item()

    return step


def sparse_embedding(device: str, rows: int) -> Step:
    table = nn.Embedding(rows, 256, sparse=True).to(device)
    adam = optim.SparseAdam(table.parameters())
    return lambda: descend(table(torch.randint(rows, (64,)).to(device)).square().mean(), adam).item()


def jobs() -> dict[str, Callable[[str], Step]]:
    found: dict[str, Callable[[str], Step]] = {
        "GRU, 50 to 150 steps": partial(recurrent, kind=nn.GRU, width=16, lengths=range(50, 151)),
        "LSTM, 100 steps": partial(recurrent, kind=nn.LSTM, width=32, lengths=range(100, 101)),
        "choosing an action": acting,
        "one token over a cache": partial(decoding, rows=40_000),
    }
    tables = {
        "32 rows read": looking_up,
        "32 rows trained on": training_on_rows,
        "64 rows written": writing_rows,
        "64 rows of SparseAdam": sparse_embedding,
    }
    for (title, job), rows in itertools.product(tables.items(), (40_000, 400_000)):
        found[f"{title}, of {rows:,}"] = partial(job, rows=rows)
    return found


def milliseconds(step: Step, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        step()
    return (time.perf_counter() - start) / count * 1e3


@cache
def step_of(title: str, device: str) -> Step:
    return jobs()[title](device)


def turn(title: str, device: str, count: int) -> float:
    return milliseconds(step_of(title, device), count)


def recording() -> str:
    """The results are dropped, so nothing is computed."""

    def attention(length: int) -> None:
        query = torch.empty(1, 8, length, 128, dtype=torch.bfloat16, device="tutti", requires_grad=True)
        result = F.scaled_dot_product_attention(query, query, query, is_causal=True)
        torch.autograd.grad(result, query, result.detach())

    def convolution(side: int) -> None:
        weight = torch.empty(32, 32, 3, 3, 3, device="tutti", requires_grad=True)
        result = F.conv3d(torch.empty(1, 32, side, side, side, device="tutti"), weight, stride=2, padding=1)
        torch.autograd.grad(result, weight, result.detach())

    rows = [["recorded, with its backward pass", "ms"]]
    for title, record, size in (("attention, 262,144 tokens", attention, 262_144), ("conv3d, 512³", convolution, 512)):
        record(16)
        rows.append([title, f"{milliseconds(partial(record, size), 1):.1f}"])
    return markdown(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=7)
    parser.add_argument("--steps", type=positive, default=40, help="in a round")
    args = parser.parse_args()
    print(f"Medians of {args.rounds} rounds, on {describe_machine()}\n")
    rows = [["step", "stock, ms", "tutti, ms", "tutti / stock"]]
    for title in jobs():
        # A pool of cores changes how OpenMP's threads wait, so stock PyTorch needs a process without one.
        with get_context("spawn").Pool(1) as for_stock, get_context("spawn").Pool(1) as for_tutti:
            sides = (for_stock, "cpu"), (for_tutti, "tutti")
            turns = [[side.apply(turn, (title, on, args.steps)) for side, on in sides] for _ in range(1 + args.rounds)]
        stock, ours = map(median, zip(*turns[1:], strict=True))
        rows.append([title, f"{stock:.3f}", f"{ours:.3f}", f"{ours / stock:.2f}"])
    print(f"{markdown(rows)}\n\n{recording()}")


if __name__ == "__main__":
    main()
