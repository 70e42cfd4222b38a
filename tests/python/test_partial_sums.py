"""Sixteen-bit floats keep stock's accuracy however a step is split, since partial sums are added in float32."""

import functools
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tutti
from parity import assert_matches_cpu

pytestmark = pytest.mark.own_pool

BATCH = 512


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(8, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, 0, "gelu", batch_first=True, norm_first=True)
        self.head = nn.Linear(16, 1)

    def forward(self, tokens):
        return self.head(self.layer(self.embedding(tokens))).mean(1)


def dense():
    return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1), nn.Flatten())


def convolutional():
    layers = nn.Conv2d(1, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Tanh(), nn.Conv2d(4, 4, 3, padding=1), nn.Tanh()
    return nn.Sequential(*layers, nn.Conv2d(4, 1, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())


MODELS = {
    "mlp": (dense, lambda: torch.rand(BATCH, 32, 4)),
    "convolutional": (convolutional, lambda: torch.rand(BATCH, 1, 16, 16)),
    "transformer": (Transformer, lambda: torch.randint(8, (BATCH, 32))),
}


def gradient(name, device, dtype, autocast):
    torch.manual_seed(0)
    model, x = (make() for make in MODELS[name])
    kept = torch.float32 if autocast else dtype
    model = model.to(device, kept)
    x = x.to(device, kept if x.is_floating_point() else None)
    with torch.autocast(device, dtype if autocast else None, enabled=autocast):
        output = model(x).to(torch.promote_types(dtype, torch.float32))
    # Scaled as GradScaler would, so that float16's error is its rounding and not its underflow.
    loss = 256 * (output - 2).square().mean()
    del output
    loss.backward()
    tutti.synchronize()
    return torch.cat([parameter.grad.cpu().double().flatten() for parameter in model.parameters()])


reference = functools.cache(gradient)


def assert_as_accurate_as_stock(name, dtype, autocast):
    exact = reference(name, "cpu", torch.double, False)
    ours, stock = gradient(name, "tutti", dtype, autocast), reference(name, "cpu", dtype, autocast)
    assert (ours - exact).norm() <= 1.5 * (stock - exact).norm()


PRECISIONS = [(dtype, autocast) for dtype in (torch.bfloat16, torch.half) for autocast in (True, False)]
every_precision = pytest.mark.parametrize(("dtype", "autocast"), PRECISIONS, ids=str)


@pytest.mark.one_in(2)
@every_precision
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("where", ["4xcpu", "4xsim"])
def test_under_every_strategy(where, name, dtype, autocast):
    for strategy in ("single", "data", "pipeline", "tensor", "auto"):
        tutti.configure(devices=where, strategy=strategy)
        assert_as_accurate_as_stock(name, dtype, autocast)


@pytest.mark.one_in(7)
@every_precision
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("where", "strategy"), [("1xcpu", "single"), ("2xsim", "data"), ("2xsim", "pipeline")])
def test_with_up_to_128_micro_batches(where, strategy, name, dtype, autocast):
    counts, cap = [1], 2**24
    while counts[-1] < 128:
        tutti.configure(devices=where, strategy=strategy, memory=cap)
        assert_as_accurate_as_stock(name, dtype, autocast)
        found = re.search(r"(\d+) micro-batches", tutti.explain().splitlines()[0])
        counts.append(int(found[1]) if found else 1)
        cap = int(cap / (4 if counts[-1] < 16 else 1.6))


def halves(*shape):
    """Each half of the batch alone sums to more than a float16 holds."""
    return torch.cat([torch.full((32, *shape), 4096.0), torch.full((32, *shape), -4096.0)]).half()


CANCELLING = {
    "linear": (lambda: nn.Linear(8, 8), torch.ones(64, 8).half()),
    "convolution": (lambda: nn.Conv1d(2, 2, 1), torch.ones(64, 2, 1).half()),
    "prelu": (nn.PReLU, -torch.ones(64, 8).half()),
    "layer_norm": (lambda: nn.LayerNorm(2), torch.tensor([1.0, -1]).repeat(64, 1).half()),
    "embedding": (lambda: nn.Embedding(2, 8), torch.zeros(64, dtype=torch.long)),
}


@pytest.mark.parametrize("layer", CANCELLING)
@pytest.mark.parametrize("where", ["2xcpu", "2xsim"])
def test_float16_parts_may_overflow_where_their_total_does_not(where, layer):
    tutti.configure(devices=where, strategy="data")
    make, x = CANCELLING[layer]
    model = make().half().to("tutti")
    y = model(x.to("tutti"))
    y.backward(halves(*y.shape[1:]).to("tutti"))
    tutti.synchronize()
    assert all(parameter.grad.cpu().eq(0).all() for parameter in model.parameters())


@pytest.mark.parametrize("where", ["2xcpu", "2xsim"])
def test_a_matmul_that_is_split_along_its_sum_adds_its_bias_once(where):
    tutti.configure(devices=where, strategy="tensor")

    def program(device):
        x, first, second = (torch.randint(-2, 3, shape).half().to(device) for shape in [(1, 2), (512, 2), (512, 1)])
        hidden = F.linear(x, first.requires_grad_())
        return torch.addmm(torch.full((1,), 3.0).half().to(device), hidden, second.requires_grad_(), beta=2, alpha=0.5)

    assert_matches_cpu(program, rtol=0, atol=0)


@pytest.mark.parametrize("where", ["2xcpu", "2xsim"])
def test_partial_sums_outlast_their_launch_and_their_pool(where):
    tutti.configure(devices=where, strategy="data")
    weight = torch.ones(8, 8).half().to("tutti").requires_grad_()
    for _ in range(2):
        F.linear(torch.ones(64, 8).half().to("tutti"), weight).backward(halves(8).add_(4).to("tutti"))
        tutti.synchronize()
    tutti.configure(devices="3xcpu")
    assert (weight.grad + 1).dtype == torch.half
    assert (weight.grad + 1).tolist() == [[513] * 8] * 8
