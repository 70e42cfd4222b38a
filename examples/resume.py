"""Training that goes on from its last checkpoint when it is started again, on however many machines are left."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tutti  # noqa: F401  (registers the device)

WIDTH = 256


def batch(step: int, rows: int) -> tuple[Tensor, Tensor]:
    """It depends on the step alone, so a resumed run sees the data that an unbroken one would."""
    x = torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(step))
    return x, x.roll(1, dims=1).tanh()


def save(state: dict[str, object], path: Path) -> None:
    """A failure while it writes leaves the last checkpoint whole."""
    draft = path.with_name(path.name + ".draft")
    torch.save(state, draft)
    draft.replace(path)


def train(device: str, checkpoint: Path, steps: int, every: int, rows: int) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh()))).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    done = 0
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location="cpu")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
        print(f"resuming after step {done}", flush=True)

    for step in range(done + 1, steps + 1):
        x, y = (tensor.to(device) for tensor in batch(step, rows))
        loss = F.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % every == 0 or step == steps:
            save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, checkpoint)
            print(f"step {step:4}  loss {loss.item():.6f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="tutti", help="tutti (the default) or cpu")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"), metavar="FILE")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--every", type=int, default=50, help="steps between checkpoints")
    parser.add_argument("--rows", type=int, default=1024, help="in a batch")
    args = parser.parse_args()
    if min(args.steps, args.every, args.rows) < 1:
        parser.error("--steps, --every and --rows take numbers above 0")
    train(**vars(args))
