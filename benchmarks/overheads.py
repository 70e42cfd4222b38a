"""What tutti costs where there is little arithmetic to gain on: for each op, for each step, and for each read."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn, optim
from torch.utils._python_dispatch import TorchDispatchMode

from bench import check, positive
from machine import describe_machine
from measure import Result, Schedule, Trial, race
from report import markdown, step_time
from workloads import Batch, Job, dense_autoencoder, descend, mlp


def tiny_ops(device: str, width: int) -> Job:
    """A deep chain of ops on tensors of `width` squared elements, the same ops on any device."""
    torch.manual_seed(0)
    shapes = {"weights": (width, width), "biases": (width,)}
    lists = {name: nn.ParameterList(0.1 * torch.randn(shape) for _ in range(40)) for name, shape in shapes.items()}
    m = nn.ModuleDict(lists).to(device)
    layers = list(zip(m["weights"], m["biases"], strict=True))
    sgd = optim.SGD(m.parameters(), lr=1e-4, momentum=0.9, foreach=False)

    def step(x: Tensor) -> Tensor:
        x = x.to(device)
        # The backward pass stays on this thread, whose time is what is measured.
        with torch.autograd.set_multithreading_enabled(False):
            for weight, bias in layers:
                x = x + F.linear(x, weight, bias).tanh() * x.sigmoid()
            return descend(x.square().sum(), sgd)

    return Job(m, [sgd], lambda g: (torch.randn(width, width, generator=g),), step)


class OpCounter(TorchDispatchMode):
    """Counts the ops that are not views."""

    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not op.is_view
        return op(*args, **(kwargs or {}))


def count_ops(job: Job) -> int:
    batch = job.batch(0)
    job.step(*batch)
    with OpCounter() as counter:
        job.step(*batch)
    return counter.count


def classifier(device: str, reads: Callable[[nn.Module, Tensor, Tensor, Tensor], object] | None = None) -> Job:
    """A step of about a millisecond, after which `reads` gets the model, the logits, the labels and the loss."""
    rows, widths = 96, (256, 256, 128, 10)
    torch.manual_seed(0)
    m = nn.ModuleDict({"net": mlp(*widths)}).to(device)
    sgd = optim.SGD(m.parameters(), lr=1e-4, momentum=0.9)

    def draw(g: torch.Generator) -> Batch:
        return torch.randn(rows, widths[0], generator=g), torch.randint(widths[-1], (rows,), generator=g)

    def step(x: Tensor, labels: Tensor) -> Tensor:
        logits, labels = m["net"](x.to(device)), labels.to(device)
        loss = descend(F.cross_entropy(logits, labels), sgd)
        if reads:
            reads(m, logits, labels, loss)
        return loss

    return Job(m, [sgd], draw, step)


def read_loss(model: nn.Module, logits: Tensor, labels: Tensor, loss: Tensor) -> float:
    return loss.item()


def read_much(model: nn.Module, logits: Tensor, labels: Tensor, loss: Tensor) -> list[float]:
    """What a script that logs everything reads. All but the first need ops of their own."""
    logged = [loss.item(), (logits.argmax(1) == labels).float().mean().item()]
    return logged + [parameter.grad.norm().item() for parameter in model.parameters()]


def gathering(device: str) -> Job:
    """`dense_autoencoder`, whose script picks each batch from a data set with a parallel CPU op."""
    job = dense_autoencoder(device)
    images = torch.cat([job.batch(index)[0] for index in range(32)])
    rows = len(job.batch(0)[0])
    return replace(
        job,
        draw=lambda g: (torch.randint(len(images), (rows,), generator=g),),
        step=lambda indices: job.step(images[indices]),
    )


LOOPS: dict[str, Callable[[str], Job]] = {
    "small model, no reads": classifier,
    "small model, loss.item() in each step": partial(classifier, reads=read_loss),
    "small model, 8 reads in each step": partial(classifier, reads=read_much),
    "dense_autoencoder, batches ready": dense_autoencoder,
    "dense_autoencoder, images[indices] in each step": gathering,
}


def cost_of_an_op(schedule: Schedule) -> str:
    """The front end is PyTorch on tensors without elements, for which no kernel runs and no data is allocated."""
    ops = count_ops(tiny_ops("cpu", 4))
    trials = {
        "tutti": Trial("tutti", partial(tiny_ops, width=4)),
        "stock": Trial("stock", partial(tiny_ops, width=4)),
        "front end": Trial("stock", partial(tiny_ops, width=0)),
    }
    results = race({name: [trial] for name, trial in trials.items()}, schedule)
    floor = results.pop("front end")
    check({"tiny ops": results, "empty ops": {"stock": floor}})

    def row(name: str, result: Result) -> list[str]:
        script = result.script_milliseconds
        added = [ours - theirs for ours, theirs in zip(script, floor.script_milliseconds, strict=True)]
        figures = median(script), median(added), result.median
        return [name, *(f"{1000 * milliseconds / ops:.2f}" for milliseconds in figures)]

    header = ["µs an op", "script's CPU time", "over the front end", "on the clock"]
    rows = [row("front end: empty CPU tensors", floor), *(row(f"{n}, 4x4 tensors", r) for n, r in results.items())]
    return f"A training step of {ops} tiny ops, not counting views\n\n{markdown([header, *rows])}"


def cost_of_loops(schedule: Schedule) -> str:
    rows = [["loop", "stock, ms", "tutti, ms", "tutti / stock"]]
    for title, build in LOOPS.items():
        results = race({name: [Trial(name, build)] for name in ("stock", "tutti")}, schedule)
        check({title: results})
        stock, ours = results.values()
        rows.append([title, step_time(stock), step_time(ours), f"{ours.median / stock.median:.2f}"])
    return markdown(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=7)
    parser.add_argument("--seconds", type=float, default=0.2, help="of a turn")
    parser.add_argument("--only", choices=["ops", "loops"])
    args = parser.parse_args()
    schedule = Schedule(args.rounds, warmup=10, seconds=args.seconds)
    print(f"Medians (and ranges) of {args.rounds} rounds, on {describe_machine()}")
    for name, section in (("ops", cost_of_an_op), ("loops", cost_of_loops)):
        if args.only in (None, name):
            print(f"\n{section(schedule)}", flush=True)


if __name__ == "__main__":
    main()
