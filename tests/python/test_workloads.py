"""The six reference jobs."""

import pytest
import torch

import parity
import tutti
from parity import assert_matches_cpu, assert_split, on_cpu, shares
from workloads import WORKLOADS

jobs = pytest.mark.parametrize("name", WORKLOADS)


def train(name, device, steps=5, read=lambda loss: loss):
    job = WORKLOADS[name](device, small=True)
    losses = [read(job.step(*job.batch(index))) for index in range(steps)]
    return {"losses": losses, "state": job.models.state_dict(), "grads": [p.grad for p in job.models.parameters()]}


@jobs
def test_losses_parameters_and_buffers_match_in_float64(name, devices, float64):
    assert_matches_cpu(lambda device: train(name, device))
    assert_split()


@jobs
def test_losses_match_in_float32(name, devices):
    assert_matches_cpu(lambda device: train(name, device)["losses"], rtol=1e-4, atol=0)


@jobs
@pytest.mark.parametrize("strategy", ["auto", "single"])
def test_other_strategies_match(name, strategy, float64):
    tutti.configure(strategy=strategy)
    assert_matches_cpu(lambda device: train(name, device, read=torch.Tensor.item))
    if strategy == "single":
        assert tutti.stats()["strategy"] == "single"
        assert shares() == [1] + [0] * (parity.POOL.size - 1)


@jobs
@pytest.mark.parametrize("rows", [1, 2, 3])
def test_a_batch_smaller_than_the_pool(name, rows, float64):
    tutti.configure(devices=parity.devices(4))

    def program(device):
        job = WORKLOADS[name](device, small=True)
        losses = [job.step(*(tensor[:rows] for tensor in job.batch(index))) for index in range(3)]
        return losses, job.models.state_dict()

    assert_matches_cpu(program)


@jobs
def test_the_same_plan_gives_the_same_bits(name):
    first, second = (on_cpu(train(name, "tutti")) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.one_in(2)
@jobs
@pytest.mark.own_pool
def test_at_full_size_both_devices_work_and_a_schedule_causes_no_planning(name):
    tutti.configure(devices="2xcpu", strategy="auto")
    job = WORKLOADS[name]("tutti")
    schedules = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9) for optimizer in job.optimizers]
    for index in range(6):
        if index == 4:
            tutti.reset_stats()
        job.step(*job.batch(index)).item()
        for schedule in schedules:
            schedule.step()
    assert min(shares()) >= 0.4
    assert (tutti.stats()["unsplit_ops"], tutti.stats()["plans_built"]) == ({}, 0)


@pytest.mark.own_pool
def test_the_language_model_sends_no_activations():
    """Twice the batch sends the same bytes, but for the extra token ids."""
    tutti.configure(devices="2xcpu")
    job = WORKLOADS["language_model"]("tutti", small=True)
    (ids,) = job.batch(0)
    sent = []
    for batch in (ids, ids, ids.repeat(2, 1)):
        tutti.reset_stats()
        job.step(batch)
        sent.append(sum(device["bytes_sent"] for device in tutti.stats()["devices"]))
    assert 0 <= sent[2] - sent[1] <= 2 * ids.nbytes
