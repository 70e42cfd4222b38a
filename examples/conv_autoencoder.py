"""A deep convolutional autoencoder with BatchNorm and skip connections, which removes noise from pictures.

However the pool splits it, BatchNorm's statistics are those of the whole batch.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tutti  # noqa: F401  (registers the device)


def block(first: nn.Conv2d | nn.ConvTranspose2d) -> nn.Module:
    channels = first.out_channels
    second = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
    return nn.Sequential(first, nn.BatchNorm2d(channels), nn.ReLU(), second, nn.BatchNorm2d(channels), nn.ReLU())


class Denoiser(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        sizes = [(width << level, width << level + 1) for level in range(3)]
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.down = nn.ModuleList(block(nn.Conv2d(few, many, 2, 2, bias=False)) for few, many in sizes)
        self.up = nn.ModuleList(block(nn.ConvTranspose2d(many, few, 2, 2, bias=False)) for few, many in sizes[::-1])
        self.head = nn.Conv2d(width, 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.stem(x), []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for up in self.up:
            x = up(x) + skips.pop()
        return self.head(x)


def pictures(count: int = 32) -> tuple[Tensor, Tensor]:
    """Smooth colours, with and without noise."""
    clean = F.interpolate(torch.rand(count, 3, 4, 4), size=32, mode="bilinear")
    return clean + 0.2 * torch.randn_like(clean), clean


def train(device: str, steps: int, width: int) -> nn.Module:
    torch.manual_seed(0)
    model = Denoiser(width).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for step in range(1, steps + 1):
        noisy, clean = (images.to(device) for images in pictures())
        loss = F.mse_loss(model(noisy), clean)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step in (1, steps) or step % 20 == 0:
            print(f"step {step:4}  loss {loss.item():.6f}")
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="tutti", help="tutti (the default) or cpu")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--width", type=int, default=16, help="fewer channels make it quick")
    model = train(**vars(parser.parse_args()))
