"""An encoder on one device and its decoder on another. Gradients cross between them, so all parameters learn."""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tutti

FEATURES = 256


class Autoencoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(FEATURES, 512), nn.ReLU(), nn.Linear(512, 16))
        self.decoder = nn.Sequential(nn.Linear(16, 512), nn.ReLU(), nn.Linear(512, FEATURES))

    def forward(self, x: Tensor) -> Tensor:
        return self.decoder(self.encoder(x))


def waves(count: int) -> Tensor:
    frequency, phase = torch.rand(2, count, 1)
    return torch.sin(torch.linspace(0, 12, FEATURES) * frequency + 6 * phase)


def train(device: str, steps: int) -> nn.Module:
    torch.manual_seed(0)
    model = Autoencoder().to(device)
    if device == "tutti":
        # Pins are optional. Without them, tutti chooses the split.
        tutti.place(model.encoder, 0)
        tutti.place(model.decoder, len(tutti.stats()["devices"]) - 1)
    tutti.watch(model)  # warns if some parameters are not learning
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for step in range(1, steps + 1):
        x = waves(256).to(device)
        loss = F.mse_loss(model(x), x)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step in (1, steps) or step % 50 == 0:
            print(f"step {step:4}  loss {loss.item():.6f}")
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="tutti", help="tutti (the default) or cpu")
    parser.add_argument("--steps", type=int, default=300)
    model = train(**vars(parser.parse_args()))
