"""Training loops that DataParallel, DDP or pipelines get wrong or refuse."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import tutti
from parity import assert_matches_cpu, assert_split, assert_strategy_used
from workloads import descend, mlp

pytestmark = pytest.mark.usefixtures("float64")


def fit(model, batches, loss_of, device):
    model.to(device)
    optimizer = optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    losses = [descend(loss_of(model, *(tensor.to(device) for tensor in batch)), optimizer) for batch in batches]
    return losses, model.state_dict()


def draws(*shape, steps=3):
    return [(torch.randn(*shape),) for _ in range(steps)]


@pytest.mark.parametrize("reduction", ["sum", "mean"])
@pytest.mark.parametrize("loss", [F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.binary_cross_entropy_with_logits])
def test_batches_of_uneven_sizes(loss, reduction, devices):
    def program(device):
        batches = [(torch.randn(rows, 5), torch.rand(rows, 3)) for rows in (11, 1, 7)]
        return fit(mlp(5, 8, 3), batches, lambda model, x, y: loss(model(x), y, reduction=reduction), device)

    assert_matches_cpu(program)
    assert_split()


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("reduction", ["sum", "mean"])
@pytest.mark.parametrize("pixels", [(), (3, 2)])
def test_cross_entropy_with_half_the_batch_ignored(weighted, smoothing, reduction, pixels):
    def program(device):
        weight = torch.rand(4).to(device) if weighted else None
        labels = torch.randint(4, (12, *pixels))
        labels[:6] = -100
        model = nn.Conv2d(5, 4, 1) if pixels else mlp(5, 8, 4)
        loss = nn.CrossEntropyLoss(weight, reduction=reduction, label_smoothing=smoothing)
        batches = [(torch.randn(12, 5, *pixels), labels)] * 3
        return fit(model, batches, lambda model, x, y: loss(model(x), y), device)

    assert_matches_cpu(program)
    assert_strategy_used()


@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}])
def test_batch_norm_over_halves_with_very_different_means(options, devices):
    def program(device):
        offsets = 1e5 + torch.tensor([0.0] * 5 + [300.0] * 6).view(11, 1, 1, 1)
        batches = [(x + offsets,) for (x,) in draws(11, 3, 4, 4)]
        model = nn.Sequential(nn.BatchNorm2d(3, **options), nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2, **options))
        trained = fit(model, batches, lambda model, x: model(x).sin().mean(), device)
        return trained, model.eval()(batches[0][0].to(device))

    assert_matches_cpu(program)
    assert_split()


def test_a_contrastive_loss_sees_every_pair(devices):
    def loss(model, a, b):
        similarity = F.normalize(model(a)) @ F.normalize(model(b)).T / 0.1
        labels = torch.arange(len(a)).to(a.device)
        return F.cross_entropy(similarity, labels) + F.cross_entropy(similarity.T, labels)

    assert_matches_cpu(lambda device: fit(mlp(5, 8, 4), [tuple(torch.randn(2, 10, 5))] * 3, loss, device))
    assert_split()


@pytest.mark.parametrize("convolutional", [False, True])
def test_a_gradient_penalty(convolutional, devices):
    def loss(model, x):
        x.requires_grad_()
        score = model(x)
        (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
        return score.mean() + (slope.flatten(1).norm(dim=1) - 1).square().mean()

    def program(device):
        first = (
            [nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Flatten()]
            if convolutional
            else [nn.Flatten(), nn.Linear(32, 12)]
        )
        return fit(nn.Sequential(*first, nn.Tanh(), nn.Linear(12, 1)), draws(24, 2, 4, 4), loss, device)

    assert_matches_cpu(program)
    assert_split()


@pytest.mark.parametrize("read_each_loss", [False, True])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_accumulating_a_varying_number_of_batches_then_clipping(read_each_loss, set_to_none, devices):
    def program(device):
        model = mlp(5, 8, 3).to(device)
        optimizer = optim.Adam(model.parameters(), lr=0.01)
        seen = []
        for count in (1, 3, 2, 4):
            optimizer.zero_grad(set_to_none)
            for (x,) in draws(8, 5, steps=count):
                loss = model(x.to(device)).square().sum()
                loss.backward()
                seen.append(loss.item() if read_each_loss else loss)
            seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
            optimizer.step()
        return seen, model.state_dict()

    assert_matches_cpu(program)
    assert_split()


def test_a_gan_with_batch_norm_and_two_optimizers(devices):
    def program(device):
        generator = nn.Sequential(
            nn.ConvTranspose2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(True), nn.ConvTranspose2d(4, 1, 2)
        )
        critic = nn.Sequential(
            nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.LeakyReLU(0.2, True), nn.Conv2d(4, 1, 2)
        )
        both = nn.ModuleList([generator, critic]).to(device)
        for_generator, for_critic = (optim.Adam(model.parameters(), 0.01, (0.5, 0.999)) for model in both)
        losses = []
        for _ in range(3):
            real, fake = torch.randn(8, 1, 4, 4).to(device), generator(torch.randn(8, 3, 1, 1).to(device))
            losses.append(
                descend(F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean(), for_critic)
            )
            losses.append(descend(F.softplus(-critic(fake)).mean(), for_generator))
        return losses, both.state_dict()

    assert_matches_cpu(program)
    assert_split()


def test_a_head_that_is_unused_in_some_steps_has_no_gradient(devices):
    def program(device):
        model = nn.ModuleList([nn.Linear(5, 6), nn.Linear(6, 2), nn.Linear(6, 3)]).to(device)
        optimizer = optim.AdamW(model.parameters(), lr=0.01)
        for head in (1, 1, 2, 1, 2):
            descend(model[head](model[0](torch.randn(8, 5).to(device))).square().mean(), optimizer)
            assert model[3 - head].weight.grad is None
        return model.state_dict()

    assert_matches_cpu(program)
    assert_split()


def test_weights_tied_and_an_optimizer_built_before_the_move(devices):
    def program(device):
        model = nn.Sequential(nn.Embedding(7, 4), nn.Tanh(), nn.Linear(4, 7))
        model[2].weight = model[0].weight
        optimizer = optim.Adam(model.parameters(), lr=0.05)
        model.to(device)
        assert model[2].weight is model[0].weight
        for _ in range(3):
            ids = torch.randint(7, (9,)).to(device)
            descend(F.cross_entropy(model(ids), ids), optimizer)
        return model.state_dict()

    assert_matches_cpu(program)
    assert_split()


def test_a_branch_on_the_loss_before_backward(devices):
    def loss(model, x):
        error = model(x).square().mean()
        return error * 2 if error.item() > 0.05 else error[None][error[None] > 0].sum()

    assert_matches_cpu(lambda device: fit(mlp(5, 8, 3), draws(9, 5, steps=6), loss, device))


def test_a_hand_written_update_with_a_moving_average(devices):
    def program(device):
        model = mlp(5, 8, 3).to(device)
        averages = [p.detach().clone() for p in model.parameters()]
        snapshots = []
        for (x,) in draws(8, 5, steps=4):
            model.zero_grad()
            model(x.to(device)).square().mean().backward()
            snapshots.append(model[0].weight.detach().clone())
            for p, average in zip(model.parameters(), averages, strict=True):
                p.data -= 0.1 * p.grad
                average.lerp_(p.data, 0.3)
        return model.state_dict(), averages, snapshots

    assert_matches_cpu(program)
    assert_split()


def test_channels_last(devices):
    def program(device):
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 3))
        model.to(device, memory_format=torch.channels_last)
        batches = [(x.contiguous(memory_format=torch.channels_last),) for (x,) in draws(8, 3, 6, 6)]
        assert model(batches[0][0].to(device)).is_contiguous(memory_format=torch.channels_last)
        return fit(model, batches, lambda model, x: model(x).square().mean(), device)

    assert_matches_cpu(program)
    assert_split()


def test_batches_sliced_from_a_dataset_on_the_device_share_their_plans():
    def program(device):
        data = torch.randn(8 * 30, 5).to(device)
        return fit(mlp(5, 8, 5), zip(data.split(8)), lambda model, x: F.mse_loss(model(x), x), device)

    assert_matches_cpu(program)
    assert_split()
    assert tutti.stats()["plans_built"] <= 3
