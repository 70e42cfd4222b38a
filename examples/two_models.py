"""Two models on two devices, each with its own loader, loss and optimizer, and a cosine loss that joins them."""

import argparse
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import tutti

CLASSES = 10


class Tower(nn.Module):
    def __init__(self, features: int, outputs: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(features, 512), nn.GELU(), nn.Linear(512, 64))
        self.head = nn.Linear(64, outputs)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        embedding = self.embed(x)
        return embedding, self.head(embedding)


def loaders(count: int = 2048) -> tuple[DataLoader, DataLoader]:
    """Two noisy views of the same things, in the same order: one with a class, and one with a quantity."""
    things = torch.randn(count, CLASSES)
    images, sounds = (things @ torch.randn(CLASSES, size) / 3 + torch.randn(count, size) for size in (256, 128))
    return (
        DataLoader(TensorDataset(images, things.argmax(1)), batch_size=128),
        DataLoader(TensorDataset(sounds, things[:, :1]), batch_size=128),
    )


def endless(loader: DataLoader) -> Iterator[list[Tensor]]:
    while True:
        yield from loader


def train(device: str, steps: int) -> nn.Module:
    torch.manual_seed(0)
    seeing, hearing = Tower(256, CLASSES).to(device), Tower(128, 1).to(device)
    if device == "tutti":
        tutti.place(seeing, 0)
        tutti.place(hearing, len(tutti.stats()["devices"]) - 1)
    optimizers = [torch.optim.Adam(seeing.parameters(), 1e-3), torch.optim.SGD(hearing.parameters(), 0.05, 0.9)]
    pictures, recordings = map(endless, loaders())
    for step in range(1, steps + 1):
        image, label, sound, quantity = (tensor.to(device) for tensor in (*next(pictures), *next(recordings)))
        seen, logits = seeing(image)
        heard, estimate = hearing(sound)
        disagreement = 1 - F.cosine_similarity(seen, heard).mean()
        loss = F.cross_entropy(logits, label) + F.mse_loss(estimate, quantity) + disagreement
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        if step in (1, steps) or step % 50 == 0:
            print(f"step {step:4}  loss {loss.item():.6f}  cosine loss {disagreement.item():.6f}")
    return nn.ModuleList([seeing, hearing])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="tutti", help="tutti (the default) or cpu")
    parser.add_argument("--steps", type=int, default=300)
    model = train(**vars(parser.parse_args()))
