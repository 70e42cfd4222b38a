"""ResNet-18 and a small GPT-2 as jobs, beside the six of `workloads`."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn, optim

from workloads import WORKLOADS, Batch, Job, descend


def normed_conv(fan_in: int, fan_out: int, size: int, stride: int) -> nn.Sequential:
    conv = nn.Conv2d(fan_in, fan_out, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return nn.Sequential(conv, nn.BatchNorm2d(fan_out))


class ResidualBlock(nn.Module):
    def __init__(self, fan_in: int, fan_out: int) -> None:
        super().__init__()
        stride = 1 if fan_in == fan_out else 2
        self.first = normed_conv(fan_in, fan_out, 3, stride)
        self.second = normed_conv(fan_out, fan_out, 3, 1)
        self.shortcut = nn.Identity() if stride == 1 else normed_conv(fan_in, fan_out, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.second(self.first(x).relu_())
        y += self.shortcut(x)
        return y.relu_()


class ResNet18(nn.Module):
    def __init__(self, c: int, classes: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(normed_conv(3, c, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
        widths = [c * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
        self.blocks = nn.ModuleList(map(ResidualBlock, widths, widths[1:]))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], classes))

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def resnet18(device: str, small: bool = False) -> Job:
    """The ImageNet architecture, with in-place ReLUs and sums, and SGD with momentum."""
    rows, side, channels, classes = (8, 64, 4, 10) if small else (16, 128, 64, 1000)
    torch.manual_seed(0)
    m = nn.ModuleDict({"net": ResNet18(channels, classes)}).to(device)
    # At a higher rate, rounding differences grow too fast for the losses to be compared.
    sgd = optim.SGD(m.parameters(), lr=1e-3, momentum=0.9, weight_decay=1e-4)

    def draw(g: torch.Generator) -> Batch:
        return torch.randn(rows, 3, side, side, generator=g), torch.randint(classes, (rows,), generator=g)

    def step(images: Tensor, labels: Tensor) -> Tensor:
        return descend(F.cross_entropy(m["net"](images.to(device)), labels.to(device)), sgd)

    return Job(m, [sgd], draw, step)


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        rows, length, width = x.shape
        parts = self.qkv(self.norm(x)).split(width, dim=2)
        q, k, v = (part.view(rows, length, self.heads, -1).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).contiguous().view(rows, length, width))
        return x + self.mlp(x)


class Gpt2(nn.Module):
    def __init__(self, vocabulary: int, length: int, width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(length, width)
        self.blocks = nn.ModuleList(TransformerBlock(width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.tokens.weight
        for name, parameter in self.named_parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def gpt2_of_size(device: str, rows: int, vocabulary: int, length: int, width: int, heads: int, depth: int) -> Job:
    torch.manual_seed(0)
    m = nn.ModuleDict({"net": Gpt2(vocabulary, length, width, heads, depth)}).to(device)
    matrices, vectors = ([p for p in m.parameters() if p.dim() == dims] for dims in (2, 1))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    adamw = optim.AdamW(groups, lr=6e-4, betas=(0.9, 0.95))

    def draw(g: torch.Generator) -> Batch:
        ids = torch.randint(vocabulary, (rows, length + 1), generator=g)
        return ids[:, :-1].contiguous(), ids[:, 1:].contiguous()

    def step(ids: Tensor, labels: Tensor) -> Tensor:
        return descend(F.cross_entropy(m["net"](ids.to(device)).flatten(0, 1), labels.to(device).flatten()), adamw)

    return Job(m, [adamw], draw, step)


def gpt2(device: str, small: bool = False) -> Job:
    """Learned positions, pre-norm blocks, one Linear for q, k and v, a tied head, no dropout, and AdamW."""
    return gpt2_of_size(device, *((8, 50, 6, 12, 2, 2) if small else (8, 8192, 128, 384, 6, 4)))


JOBS: dict[str, Callable[..., Job]] = WORKLOADS | {build.__name__: build for build in (resnet18, gpt2)}
