"""The part of `tutti doctor` that touches hardware: python -m tutti._checkup FILE SECONDS

It appends each finding to FILE at once, as a line of JSON, so that a hang or a crash loses none.
"""

import contextlib
import json
import os
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import tutti

from . import _C, _machines

_TOLERANCE = 1e-3
"""Of a tensor's largest element. float32's rounding comes to about 3e-5."""


def _train(device: str) -> list[torch.Tensor]:
    """The losses, and how far each parameter has moved: its value would hide a lost gradient."""
    torch.manual_seed(0)
    layers = [layer for _ in range(8) for layer in (nn.Linear(128, 128), nn.LayerNorm(128), nn.Tanh())]
    model = nn.Sequential(*layers)
    before = [parameter.detach().clone() for parameter in model.parameters()]
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr=1.0, momentum=0.5)
    losses = []
    for x in torch.randn(4, 128, 128):
        loss = nn.functional.mse_loss(model(x.to(device)), x.tanh().to(device))
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        losses.append(loss.detach().cpu())
    return losses + [after.detach().cpu() - old for after, old in zip(model.parameters(), before, strict=True)]


def check_training(strategy: str, tell: Callable[..., None]) -> None:
    tell(doing=f"training with the strategy {strategy}")
    tutti.configure(strategy=strategy)
    try:
        pairs = zip(_train("tutti"), _train("cpu"), strict=True)
    except tutti.Error:
        tell(training=[{"strategy": strategy, "ok": False, "difference": None}])
        raise
    difference = torch.stack([(ours - right).abs().max() / right.abs().max() for ours, right in pairs]).max()
    ok = bool(difference <= _TOLERANCE)
    tell(
        training=[{"strategy": strategy, "ok": ok, "difference": float(difference) if difference.isfinite() else None}]
    )
    if not ok:
        remedy = "If TUTTI_LINKS=host cures that, a link is at fault. If not, try each device alone with TUTTI_DEVICES."
        tell(problems=[f"training with the strategy {strategy} gave other numbers than the CPU. {remedy}"])


def _check_all(seconds: float, tell: Callable[..., None]) -> None:
    tell(doing="waiting for the other machines")
    _machines.join()
    tell(doing="opening the devices, and checking and measuring their links")
    with contextlib.suppress(OSError):
        if version := re.search(r"\d+\.\d+[.\d]*", Path("/proc/driver/nvidia/version").read_text()):
            tell(driver=version[0])
    torch.set_float32_matmul_precision("highest")
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", tutti.Warning)
        facts = _C.machine_facts()
    tell(**facts, problems=[_plain(each.message) for each in said if each.category is tutti.Warning])
    if "TUTTI_TIMEOUT" not in os.environ:
        # The engine can say what is stuck, so it should give up before the parent does.
        tutti.configure(timeout=seconds / 4)
    for strategy in ("single", "data", "pipeline", "tensor") if len(facts["devices"]) > 1 else ("single",):
        check_training(strategy, tell)


def _plain(message: object) -> str:
    return str(message).removeprefix("tutti: ")


def main() -> None:
    with open(sys.argv[1], "a", encoding="ascii") as file:

        def tell(**news: object) -> None:
            print(json.dumps(news), file=file, flush=True)

        try:
            _check_all(float(sys.argv[2]), tell)
        except tutti.Error as error:
            tell(problems=[_plain(error)])
        tell(doing=None)
    _C.dismiss_machines(0)
    # An orderly exit would wait for a device that is stuck.
    os._exit(0)


if __name__ == "__main__":
    main()
