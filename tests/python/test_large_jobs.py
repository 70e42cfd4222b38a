"""The jobs that fit no device, in their small form, under caps that force each way of fitting them."""

import functools
import gc
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import tutti
from large_jobs import LARGE_JOBS
from parity import assert_matches_cpu, on_cpu, shares
from workloads import descend, mlp

pytestmark = [pytest.mark.own_pool, pytest.mark.usefixtures("float64", "ordered_streams")]

UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20}


def start(devices, memory="auto", host_memory=0, strategy="auto"):
    gc.collect()
    tutti.configure(devices=devices, memory=memory, host_memory=host_memory, strategy=strategy)
    tutti.reset_stats()


def peak():
    return max(device["peak_bytes"] for device in tutti.stats()["devices"])


def train(name, device):
    job = LARGE_JOBS[name](device, small=True)
    return on_cpu([[job.step(*job.batch(index)) for index in range(3)], job.models.state_dict()])


@functools.cache
def on_one_device(name):
    """The CPU's numbers, and the peak of one device."""
    start("1xsim")
    train(name, "tutti")
    return train(name, "cpu"), peak()


def assert_trains(name, devices, share, **settings):
    expected, whole = on_one_device(name)
    start(devices, int(share * whole), **settings)
    torch.testing.assert_close(train(name, "tutti"), expected, rtol=1e-6, atol=1e-8)
    assert tutti.stats()["unsplit_ops"] == {}


@pytest.mark.parametrize("name", ["one_volume", "long_context"])
def test_one_sample_trains_on_eight_devices_of_a_sixth_of_its_peak(name):
    assert_trains(name, "8xsim", 0.17)


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("name", "devices", "share", "techniques"),
    [
        ("llama_1b", "1xsim", 0.85, ["recomputing|micro-batches"]),
        ("llama_1b", "1xsim", 0.2, ["offloading"]),
        ("llama_1b", "2xsim", 0.1, ["offloading"]),
        ("lora_8b", "2xsim", 0.4, ["sparing|resharding"]),
        ("lora_8b", "1xsim", 0.2, ["offloading"]),
        ("long_context", "1xsim", 0.5, ["recomputing|offloading"]),
        ("long_context", "3xsim", 0.1, ["data", "offloading"]),
        ("one_volume", "1xsim", 0.6, ["recomputing|offloading"]),
        ("one_volume", "3xsim", 0.15, ["offloading"]),
    ],
)
def test_the_techniques_alone_and_together(name, devices, share, techniques):
    assert_trains(name, devices, share, host_memory="1GiB" if "offloading" in techniques[-1] else 0)
    for technique in techniques:
        assert re.search(technique, tutti.explain().splitlines()[0])


@pytest.mark.parametrize("devices", ["3xsim", "5xsim"])
def test_one_image_is_cut_through_every_kind_of_layer(devices):
    def program(device):
        model = nn.Sequential(
            nn.ReflectionPad2d(2),
            nn.Conv2d(2, 4, 5, 2, dilation=2),
            nn.GroupNorm(2, 4),
            nn.MaxPool2d(3, 1, 1),
            nn.Conv2d(4, 4, 3, padding=1, groups=2),
            nn.BatchNorm2d(4),
            nn.AvgPool2d(2),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.ConvTranspose2d(4, 1, 3, 2, 1, 1),
        ).to(device)
        sgd = optim.SGD(model.parameters(), 0.1)
        losses = [descend(model(x.to(device)).sin().mean(), sgd) for x in torch.randn(2, 1, 2, 203, 40)]
        return losses, model.state_dict()

    start("1xsim")
    on_cpu(program("tutti"))
    start(devices, int(1.6 * peak() / int(devices[0])))
    assert_matches_cpu(program)
    assert tutti.stats()["unsplit_ops"] == {}


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float, 1e-4), (torch.bfloat16, 5e-2)], ids=str)
@pytest.mark.parametrize("devices", ["5xsim", "5xcpu"])
def test_attention_with_one_head_is_cut_by_its_queries(devices, dtype, tolerance, causal):
    def program(device):
        operands = [torch.randn(1, 1, 736, 16).to(device, dtype).requires_grad_() for _ in range(3)]
        out = F.scaled_dot_product_attention(*operands, is_causal=causal)
        return out, torch.autograd.grad(out.sin().sum(), operands)

    start(devices, strategy="data")
    assert_matches_cpu(program, tolerance, tolerance)
    assert min(shares()) > 0.15


VOCABULARY, WIDTH = 4096, 8


def test_the_logits_of_a_whole_sequence_are_never_held():
    def program(device):
        head = nn.Linear(WIDTH, VOCABULARY).to(device)
        sgd, losses = optim.SGD(head.parameters(), 1), []
        for x, labels in zip(torch.randn(2, 1, 256, WIDTH), torch.randint(-1, VOCABULARY, (2, 256)), strict=True):
            loss = F.cross_entropy(head(x.to(device)).flatten(0, 1), labels.to(device), ignore_index=-1)
            losses.append(descend(loss, sgd))
        return losses, head.state_dict()

    start("1xsim", 256 * VOCABULARY * 8 // 2)
    assert_matches_cpu(program)


def test_a_tied_embedding_and_its_gradient_are_sharded():
    def program(device):
        table = nn.Embedding(VOCABULARY, 64).to(device)
        sgd, losses = optim.SGD(table.parameters(), 0.1), []
        for ids in torch.randint(VOCABULARY, (3, 2, 5)).to(device):
            logits = F.linear(table(ids[:, :-1]).tanh(), table.weight)
            losses.append(descend(F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()), sgd))
        return losses, table.state_dict()

    start("8xsim", VOCABULARY * 64 * 8 * 3 // 4)
    assert_matches_cpu(program)


def test_a_tensor_larger_than_any_device_is_printed_sliced_and_written():
    def program(device):
        big = torch.arange(512 * 256.0).view(512, 256).to(device).sin()
        seen = [big[::7, 3].cpu().clone(), big[200:210].sum(), big.argmax(), big[-1, -1].item()]
        text = repr(big)
        big[5], big[:, 9], big[100:400:50, 2:4] = 1, 2, 3
        return seen, [float(each) for each in re.findall(r"-?\d\.\d+", text)], big

    start("8xsim", 512 * 256 * 8 // 2)
    assert_matches_cpu(program)


def test_weights_that_go_to_their_shards_while_they_are_loaded_keep_their_values():
    start("3xsim", "1GiB")
    base, x = torch.randn(2048, 2048), torch.randn(2, 2048)
    weights = [(base + index).to("tutti") for index in range(36)]
    assert min(device["peak_bytes"] for device in tutti.stats()["devices"]) >= base.nbytes
    found = [x.to("tutti") @ weight for weight in weights]
    for index in (0, 33, 35):
        torch.testing.assert_close(found[index].cpu(), x @ (base + index))


def steps_until_refused(cap, devices, host_memory):
    """Returns the steps that were made, and the error."""
    start(devices, cap, host_memory)
    model = mlp(*[32] * 7).to("tutti")
    adam = optim.Adam(model.parameters())
    for step in range(4):
        try:
            descend(model(torch.ones(16, 32).to("tutti")).square().mean(), adam).item()
        except tutti.OutOfMemoryError as error:
            return step, str(error)
    assert peak() <= cap
    return 4, None


@pytest.mark.parametrize(("devices", "host_memory"), [("1xsim", 0), ("4xsim", 0), ("3xcpu", 0), ("2xsim", "1GiB")])
def test_a_job_trains_to_the_end_or_is_refused_at_once_with_a_size_that_does(devices, host_memory, pytestconfig):
    count = pytestconfig.getoption("caps") // 4
    outcomes, tried = set(), set()
    for cap in torch.logspace(13, 18.5, count, base=2).long().tolist():
        steps, error = steps_until_refused(cap, devices, host_memory)
        outcomes.add(steps)
        assert steps in (0, 4), (cap, error)
        size, unit = re.search(r"needs ([\d.]+) (\w+) on", error).groups() if error else (None, None)
        if error and (size, unit) not in tried:
            tried.add((size, unit))
            assert steps_until_refused(int(float(size) * UNITS[unit]), devices, host_memory) == (4, None), error
    assert outcomes == {0, 4}
