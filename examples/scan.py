"""Trains a 3-D U-Net to find a ball in one noisy scan at a time.

A batch of one leaves nothing for data parallelism to split. On "tutti" each device gets a slab of the scan instead, and
exchanges a thin halo with its neighbours. The script is written for one device.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tutti


def block(fan_in: int, fan_out: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv3d(fan_in, fan_out, 3, stride, padding=1, bias=False),
        nn.InstanceNorm3d(fan_out, affine=True),
        nn.LeakyReLU(),
    )


class UNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = block(1, width)
        self.down = nn.Sequential(block(width, 2 * width, stride=2), block(2 * width, 2 * width))
        self.up = nn.ConvTranspose3d(2 * width, width, 2, stride=2)
        self.last = nn.Sequential(block(2 * width, width), nn.Conv3d(width, 2, 1))

    def forward(self, scan: Tensor) -> Tensor:
        skip = self.first(scan)
        return self.last(torch.cat([self.up(self.down(skip)), skip], 1))


def draw_scan(side: int) -> tuple[Tensor, Tensor]:
    """A batch of one scan, and its labels: 1 inside the ball."""
    x, y, z = (torch.linspace(-1, 1, side) - (torch.rand(3, 1) - 0.5)).square()
    labels = x[:, None, None] + y[:, None] + z < 0.25
    return (labels + torch.randn(labels.shape))[None, None], labels[None].long()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("device", nargs="?", default="tutti", help="tutti (the default), cpu, ...")
parser.add_argument("--side", type=int, default=48, help="voxels along each edge of a scan")
parser.add_argument("--width", type=int, default=8, help="channels of the first layer")
parser.add_argument("--steps", type=int, default=20)
args = parser.parse_args()
if min(args.width, args.steps) < 1 or args.side < 4 or args.side % 2:
    parser.error("--width and --steps must be at least 1, and --side an even number from 4")

torch.manual_seed(0)
model = UNet(args.width).to(args.device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(1, args.steps + 1):
    scan, labels = draw_scan(args.side)
    loss = F.cross_entropy(model(scan.to(args.device)), labels.to(args.device))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step:3}  loss {loss.item():.4f}", flush=True)

if args.device == "tutti":
    print(tutti.explain())
