"""A plan takes new sizes without being made again, and still gives the CPU's numbers."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import parity
import tutti
from parity import assert_matches_cpu

pytestmark = pytest.mark.usefixtures("float64")

WIDTH = 4


def attend(x, w):
    heads = x.unflatten(2, (2, -1)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2).flatten(2)


def normalized(x, w):
    mean, variance = torch.zeros(WIDTH, device=x.device), torch.ones(WIDTH, device=x.device)
    return F.batch_norm(x.mT, mean, variance, w[0], w[1], training=True).mT * variance


def shifted_loss(x, w):
    logits = x[:, 1:] @ x[0].T
    labels = torch.arange(logits.size(1), device=x.device).repeat(len(x))
    return x + F.cross_entropy(logits.flatten(0, 1), labels, ignore_index=5)


# Each takes batch x length x WIDTH and a square weight, and has something that follows from the sizes.
LAYERS = [
    attend,
    normalized,
    shifted_loss,
    lambda x, w: (x @ w).tanh(),
    lambda x, w: (x.flatten(0, 1) @ w).view_as(x),
    lambda x, w: F.layer_norm(x, [WIDTH], w[0], w[1]),
    lambda x, w: x - x.mean(1, keepdim=True),
    lambda x, w: x / (x.var((0, 1)) + 1),
    lambda x, w: x * x.std(1, keepdim=True, correction=0.5),
    lambda x, w: x + F.mse_loss(x, x.flip(1)),
    lambda x, w: (x @ x.mT).softmax(-1) @ x,
    lambda x, w: torch.cat([x, x[:, :1]], 1),
    lambda x, w: F.pad(x, (0, 0, 2, 0))[:, 1:] * 2,
    lambda x, w: x.repeat(1, 2, 1)[:, ::2].cumsum(1),
    lambda x, w: x + torch.arange(x.size(1), device=x.device)[:, None].cos(),
    lambda x, w: x + torch.ones(x.shape[:2], device=x.device).sum() / 100,
    lambda x, w: x.transpose(0, 1).contiguous(),
    lambda x, w: F.conv1d(x.mT, w[..., None].expand(-1, -1, 3), padding=2).mT,
    lambda x, w: F.interpolate(x.mT, size=x.size(1) + 3, mode="linear").mT,
    lambda x, w: x.unfold(1, 2, 1).sum(-1).repeat(1, 2, 1),
]


def step(layers, x, w):
    x, w = x.requires_grad_(), w.requires_grad_()
    y = x
    for layer in layers:
        y = layer(y, w)
    (y.sin().mean() + w.sum()).backward()
    tutti.synchronize()
    return y, x.grad, w.grad


def shapes(rng):
    """Small sizes agree by chance in many ways. Mostly one of the two changes."""
    batch, length = rng.randint(3, 12), rng.randint(3, 12)
    for _ in range(14):
        if rng.random() < 0.3:
            batch = rng.choice([3, 4, 5, 6, 8, 9, 12, 16])
        if rng.random() < 0.9:
            length = rng.randint(3, 18)
        yield batch, length


def check_random_layers(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        layers = rng.choices(LAYERS, k=3)
        for shape in shapes(rng):
            x, w = torch.randn(*shape, WIDTH), torch.randn(WIDTH, WIDTH)
            expected, actual = (step(layers, x.to(on, copy=True), w.to(on, copy=True)) for on in ("cpu", "tutti"))
            torch.testing.assert_close(parity.on_cpu(actual), expected, msg=f"seed {seed}, {shape}: {{}}".format)
    return tutti.stats()


def test_random_layers_match_the_cpu_at_changing_sizes(request):
    stats = check_random_layers(range(request.config.getoption("--programs") // 10))
    assert stats["plans_built"] < 0.8 * stats["graphs_run"]


@pytest.mark.own_pool
@pytest.mark.parametrize("mesh", ["data=2", "data=2,sequence=2", "pipeline=2,tensor=2"])
def test_random_layers_match_the_cpu_at_changing_sizes_on_accelerators(mesh, request):
    parity.use_mesh(mesh)
    stats = check_random_layers(range(1000, 1000 + request.config.getoption("--programs") // 40))
    assert stats["plans_built"] < 0.8 * stats["graphs_run"]


def train(device, warm_up, sizes):
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True).to(device)
    adam = optim.Adam(layer.parameters(), eps=1e-3)
    for index, shape in enumerate(warm_up + sizes):
        if index == len(warm_up):
            tutti.reset_stats()
        layer(torch.randn(*shape, 8).to(device)).sin().mean().backward()
        adam.step()
        adam.zero_grad()
    return layer.state_dict()


@pytest.mark.own_pool
@pytest.mark.parametrize("kind", ["cpu", "sim"])
@pytest.mark.parametrize(
    ("warm_up", "sizes"),
    [
        ([(6, 11)] * 3 + [(6, 13)], [(6, length) for length in range(9, 20)]),
        ([(6, 11)] * 3 + [(6, 13), (10, 11)], [(4, 17), (14, 9), (12, 12)]),
        ([(7, 11)] * 3 + [(7, 13), (9, 11), (13, 11)], [(5, 17), (11, 9), (15, 12)]),
    ],
    ids=["lengths", "batches", "uneven_shards"],
)
def test_new_sizes_need_no_plan(kind, warm_up, sizes):
    tutti.configure(devices=f"2x{kind}")
    assert_matches_cpu(lambda device: train(device, warm_up, sizes))
    assert (tutti.stats()["plans_built"], tutti.stats()["strategy"]) == (0, "data")


@pytest.mark.own_pool
def test_a_pipeline_keeps_its_schedule_and_so_takes_new_lengths():
    tutti.configure(devices="2xsim", strategy="pipeline")
    warm_up, sizes = [(8, 41)] * 3 + [(8, 43), (8, 59)], [(8, length) for length in (23, 70, 52, 37, 61)]
    assert_matches_cpu(lambda device: train(device, warm_up, sizes))
    assert (tutti.stats()["plans_built"], tutti.stats()["strategy"]) == (0, "pipeline")


@pytest.mark.own_pool
def test_a_gradient_whose_size_varies_shares_no_bucket_with_others():
    def program(device):
        weight, gradients = torch.randn(8, 8).to(device).requires_grad_(), []
        for length in (11, 13, 17, 19, 14, 9, 21):
            if length == 14:
                tutti.reset_stats()
            positions = torch.randn(length, 8).to(device).requires_grad_()
            loss = ((torch.randn(60, length, 8).to(device) + positions) @ weight).sin().sum()
            gradients.append([2 * each for each in torch.autograd.grad(loss, (positions, weight))])
            tutti.synchronize()
        return gradients

    tutti.configure(devices="2xsim")
    assert_matches_cpu(program)
    assert tutti.stats()["plans_built"] == 0


def look_up_in_tied_table(length, table):
    ids = torch.randint(len(table), (1, length)).to(table.device)
    return F.linear(F.embedding(ids, table).tanh(), table).logsumexp(-1)


def attend_with_one_head(length, table):
    x = (torch.randn(1, 1, 3 * length, 16).to(table.device) @ table[:16, :16]).tanh()
    return F.scaled_dot_product_attention(x, x, x)


@pytest.mark.own_pool
@pytest.mark.parametrize(
    ("kind", "forward", "strategy", "cut"),
    [
        ("cpu", look_up_in_tied_table, "tensor", "embedding_shard"),
        ("sim", look_up_in_tied_table, "tensor", "embedding_shard"),
        ("cpu", attend_with_one_head, "data", "shard=[2, "),
    ],
)
def test_shards_that_know_their_place_take_new_lengths(kind, forward, strategy, cut, monkeypatch, capfd):
    def program(device):
        table, results = nn.Parameter(torch.randn(3000, 32).to(device) / 4), []
        for length in (101, 101, 103, 107, 109, 90, 131, 77):
            if length == 90:
                tutti.reset_stats()
            result = forward(length, table)
            results.append((result, torch.autograd.grad(result.sin().sum(), table)))
            tutti.synchronize()
        return results

    monkeypatch.setenv("TUTTI_DEBUG", "1")
    tutti.configure(devices=f"3x{kind}", strategy=strategy)
    assert_matches_cpu(program)
    assert cut in capfd.readouterr().err
    assert tutti.stats()["plans_built"] == 0


@pytest.mark.own_pool
def test_only_sizes_that_have_moved_far_are_searched():
    def searches(shape):
        train("tutti", [(6, 40)] * 3, [shape])
        return tutti.stats()["strategies_searched"]

    tutti.configure(devices="2xcpu", strategy="auto")
    assert [searches(shape) for shape in ((7, 50), (60, 200))] == [0, 1]


def test_a_growing_cache_needs_few_plans():
    def program(device):
        cache, weight = torch.randn(3, 2, 2, 16).to(device), torch.randn(16, 16).to(device)
        for _ in range(60):
            query = (cache[:, :, -1:] @ weight).tanh()
            cache = torch.cat([cache, F.scaled_dot_product_attention(query, cache, cache)], 2)
            cache.sum().item()
        return cache

    assert_matches_cpu(program)
    assert tutti.stats()["plans_built"] <= 8


@pytest.mark.own_pool
def test_new_sizes_that_do_not_fit_are_not_run():
    def total(rows):
        return (torch.ones(rows, 1024, device="tutti") * 2).cumsum(0).flatten().cumsum(0)[1023].cpu()

    tutti.configure(devices="1xsim", memory="8MiB")
    for rows in (301, 302, 400):
        assert total(rows) == 2048
    assert tutti.stats()["plans_built"] == 2
    with pytest.raises(tutti.OutOfMemoryError, match="this step needs"):
        total(900)


def test_an_error_at_new_sizes_leaves_earlier_lines():
    table, total = torch.randn(9, 3).to("tutti"), torch.zeros(3, device="tutti")

    def add_and_look_up(count, index):
        total.add_(torch.ones(count, 3, device="tutti").sum(0))
        rows = table[torch.full([count], index).to("tutti")]
        tutti.synchronize()
        return rows

    for count in (6, 12, 18):
        add_and_look_up(count, 8)
    with pytest.raises(tutti.Error, match="out of bounds"):
        add_and_look_up(24, 9)
    assert total.tolist() == [60] * 3


@pytest.mark.parametrize(
    "op",
    [
        lambda x: F.conv2d(x, x.new_ones(2, 2, 3, 3), stride=2),
        lambda x: F.conv_transpose2d(x, x.new_ones(2, 2, 3, 3), stride=2),
        lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True),
        lambda x: F.avg_pool2d(x, 100),
        lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
        lambda x: F.pad(x, (1, 2, 3, 90), mode="reflect"),
        lambda x: torch.cat([x, x[..., :77]], -1).tril(),
        lambda x: x.flatten(2).topk(50).values,
    ],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_large_calls_get_the_strides_of_the_cpu(op, layout):
    def program(device):
        x = torch.randn(2, 2, 131, 210).contiguous(memory_format=layout).to(device).requires_grad_()
        y = op(x)
        (grad,) = torch.autograd.grad(y, x, y.detach())
        return y, grad, [stride for stride, size in zip(y.stride(), y.shape, strict=True) if size > 1]

    assert_matches_cpu(program)
    assert tutti.stats()["unsplit_ops"] == {}


def test_recording_a_huge_convolution_computes_nothing():
    weight = torch.empty(4, 4, 3, 3, 3, device="tutti", requires_grad=True)
    y = F.conv3d(torch.empty(1, 4, 9000, 8001, 7002, device="tutti"), weight, stride=2)
    assert y.shape == (1, 4, 4499, 4000, 3500)
    assert torch.autograd.grad(F.max_pool3d(y, 2).sum(), weight)[0].shape == weight.shape
    assert tutti.stats()["graphs_run"] == 0
