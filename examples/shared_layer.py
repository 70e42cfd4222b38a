"""Two optimizers that share a layer, and a keyword argument that picks the branch."""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tutti  # noqa: F401  (registers the device)

FEATURES = 256
CLASSES = 10


class TwoTasks(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.shared = nn.Sequential(nn.Linear(FEATURES, 1024), nn.ReLU())
        self.heads = nn.ModuleDict({"classify": nn.Linear(1024, CLASSES), "rebuild": nn.Linear(1024, FEATURES)})

    def forward(self, x: Tensor, *, task: str) -> Tensor:
        return self.heads[task](self.shared(x))

    def optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {
            task: torch.optim.Adam([*self.shared.parameters(), *head.parameters()], lr=1e-3)
            for task, head in self.heads.items()
        }


def task_loss(task: str, output: Tensor, x: Tensor) -> Tensor:
    return F.cross_entropy(output, x[:, :CLASSES].argmax(1)) if task == "classify" else F.mse_loss(output, x)


def train(device: str, steps: int) -> nn.Module:
    torch.manual_seed(0)
    model = TwoTasks().to(device)
    optimizers = model.optimizers()
    for step in range(1, steps + 1):
        for task, optimizer in optimizers.items():
            x = torch.randn(512, FEATURES).to(device)
            loss = task_loss(task, model(x, task=task), x)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step in (1, steps) or step % 50 == 0:
                print(f"step {step:4}  loss {loss.item():.6f}  {task}")
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="tutti", help="tutti (the default) or cpu")
    parser.add_argument("--steps", type=int, default=200)
    model = train(**vars(parser.parse_args()))
