"""Models that fit no single device. sim's allocator enforces each cap."""

import gc
import io
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import tutti
from parity import assert_matches_cpu, on_cpu
from workloads import WORKLOADS, LanguageModel, SkipAutoencoder, descend, mlp

pytestmark = pytest.mark.own_pool


def start(devices, memory="auto", strategy="auto"):
    gc.collect()
    tutti.configure(devices=devices, memory=memory, strategy=strategy)
    tutti.reset_stats()


def peak():
    return max(device["peak_bytes"] for device in tutti.stats()["devices"])


def peak_on_one_device(program):
    start("1xsim")
    result = on_cpu(program("tutti"))
    return peak(), result


def unfused_peak(program):
    """A measure of the program's size that does not shrink with what fusion saves on one device."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUTTI_KERNELS", "stock")
        return peak_on_one_device(program)


def predicted_peak():
    units = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
    return max(
        float(size) * units[unit] for size, unit in re.findall(r"sim:\d+ +\S+ m?s +(\S+) (\w+)", tutti.explain())
    )


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("name", "side", "share"),
    [
        ("wide_autoencoder", 0, 0.35),
        ("skip_autoencoder", 0, 0.35),
        ("language_model", 0, 0.35),
        ("skip_autoencoder", 128, 0.45),
    ],
)
def test_a_full_size_job_trains_on_four_small_devices(name, side, share):
    def program(device):
        job = WORKLOADS[name](device)
        batches = [(torch.rand(1, 1, side, side),) if side else job.batch(index) for index in range(2)]
        return [job.step(*batch).item() for batch in batches]

    whole, losses = peak_on_one_device(program)
    assert predicted_peak() == pytest.approx(whole, rel=0.1)
    start("4xsim", int(share * whole))
    assert program("tutti") == pytest.approx(losses, rel=1e-4)
    assert predicted_peak() == pytest.approx(peak(), rel=0.1)


def deep_mlp(device, depth=12, width=96, rows=8, read_early=False, read_late=False, passes=1, checkpoint=None):
    model = mlp(*[width] * (depth + 1)).to(device)
    adam = optim.Adam(model.parameters())
    if checkpoint:
        saved = torch.load(io.BytesIO(checkpoint), map_location=device)
        model.load_state_dict(saved["model"])
        adam.load_state_dict(saved["adam"])
        del saved
    losses = []
    for _ in range(3):
        adam.zero_grad()
        for _ in range(passes):
            loss = model(torch.randn(rows, width).to(device)).sin().mean()
            losses.append(loss.item() if read_early else loss.detach())
            loss.backward()
            if read_late:
                losses[-1] = loss.item()
        adam.step()
    return {"losses": losses, "model": model.state_dict(), "adam": adam.state_dict()}


def largest_that_trains(program, step=1):
    def trains(size):
        try:
            program(size)
            tutti.synchronize()
        except tutti.OutOfMemoryError as error:
            assert "Nothing was changed" in str(error)
            return False
        finally:
            gc.collect(0)
        return True

    low, high = 0, step
    while trains(high):
        low, high = high, 2 * high
    while high - low > max(step, low // 32):
        middle = (low + high) // 2
        low, high = (middle, high) if trains(middle) else (low, middle)
    return low


def test_eight_devices_train_a_model_seven_times_as_large():
    start("1xsim", "2MiB")
    depth = largest_that_trains(lambda depth: deep_mlp("tutti", depth))
    assert depth > 8
    start("8xsim", "2MiB")
    deep_mlp("tutti", 7 * depth + 1)
    tutti.synchronize()


def test_micro_batches_take_a_batch_eight_times_as_large(float64):
    def program(device, rows):
        model = LanguageModel(50, 16, 16, 2).to(device)
        adamw = optim.AdamW(model.parameters(), eps=1e-4)
        for _ in range(2):
            ids = torch.randint(50, (rows, 17)).to(device)
            labels = ids[:, 1:].masked_fill(ids[:, 1:] % 7 == 0, -100)
            descend(F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), labels.flatten()), adamw)
        return model.state_dict()

    # Nine rows don't fit in one piece.
    start("1xsim", peak_on_one_device(lambda device: program(device, 9))[0] - 1)
    assert_matches_cpu(lambda device: program(device, 16 * 8))
    assert "micro-batches" in tutti.explain()


def test_recomputation_keeps_dropout_masks_and_batch_norm_statistics(float64):
    def program(device):
        torch.manual_seed(0)
        model = nn.Sequential(SkipAutoencoder(2), nn.Dropout(), SkipAutoencoder(2)).to(device)
        sgd = optim.SGD(model.parameters(), lr=0.01)
        return [
            descend(model(torch.rand(1, 1, 40, 40).to(device)).square().mean(), sgd) for _ in range(2)
        ], model.state_dict()

    whole, expected = peak_on_one_device(program)
    start("1xsim", int(0.55 * whole))
    torch.testing.assert_close(on_cpu(program("tutti")), expected)
    assert "recomputing" in tutti.explain()


@pytest.mark.one_in(2)
@pytest.mark.parametrize("strategy", ["auto", "data", "pipeline", "tensor"])
@pytest.mark.parametrize(
    "habit", [{}, {"read_early": True}, {"read_late": True}, {"passes": 3}, {"passes": 3, "read_early": True}], ids=str
)
@pytest.mark.parametrize("rows", [8, 512])
def test_the_first_step_fits_however_the_script_is_written(strategy, habit, rows, float64):
    start("4xsim", int(0.35 * unfused_peak(lambda device: deep_mlp(device, rows=rows, **habit))[0]), strategy)
    assert_matches_cpu(lambda device: deep_mlp(device, rows=rows, **habit))


@pytest.mark.parametrize("passes", [1, 3])
def test_a_batch_whose_activations_do_not_fit_may_have_its_loss_read_before_the_update(passes, float64):
    activations = 8 * 2048 * 32 * 8
    start("2xsim", activations // 3)
    assert_matches_cpu(lambda device: deep_mlp(device, depth=8, width=32, rows=2048, read_late=True, passes=passes))


@pytest.mark.parametrize("devices", ["4xsim", "4xcpu"])
def test_a_checkpoint_larger_than_any_device_loads_and_resumes(devices, float64):
    whole, saved = unfused_peak(deep_mlp)
    torch.save(saved, file := io.BytesIO())
    start(devices, int(0.3 * whole))
    assert_matches_cpu(lambda device: deep_mlp(device, checkpoint=file.getvalue()))
    assert peak() <= 0.3 * whole


def test_a_model_made_on_the_pool_is_spread_over_it():
    start("4xsim", "1MiB")
    with torch.device("tutti"):
        model = mlp(*[96] * 17)
    adam = optim.Adam(model.parameters())
    losses = [descend(model(torch.ones(8, 96).to("tutti")).square().mean(), adam).item() for _ in range(3)]
    assert losses[2] < losses[0]


def test_a_device_with_more_memory_takes_more(float64):
    whole, _ = unfused_peak(deep_mlp)
    start("2xsim", [whole // 4, 3 * whole // 4])
    assert_matches_cpu(deep_mlp)
    small, large = (device["peak_bytes"] for device in tutti.stats()["devices"])
    assert large > 2 * small


def test_a_step_that_cannot_fit_says_what_is_missing_and_changes_nothing():
    start("2xsim", "1MiB")
    model = mlp(16, 16, 16).to("tutti")
    adam = optim.Adam(model.parameters())

    def step(width):
        x = torch.ones(1, 16).to("tutti")
        descend(model(x).T.expand(16, width).cumsum(1).cumsum(0).sum(), adam).item()

    step(4)
    before = on_cpu([model.state_dict(), [state["exp_avg"] for state in adam.state.values()]])
    message = (
        r"needs [\d.]+ MiB on sim:\d, which has .*: [\d.]+ MiB is missing.*largest tensors are f32\[.*add a device"
    )
    with pytest.raises(tutti.OutOfMemoryError, match=message):
        step(2**17)
    after = on_cpu([model.state_dict(), [state["exp_avg"] for state in adam.state.values()]])
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    step(4)
    assert not torch.equal(model[0].weight.cpu(), before[0]["0.weight"])


def test_a_cached_plan_gives_way_when_other_tensors_have_taken_its_room(float64):
    start("1xsim", int(1.1 * peak_on_one_device(lambda device: deep_mlp(device, rows=512))[0]))
    deep_mlp("tutti", rows=512)
    assert "micro-batches" not in tutti.explain()
    ballast = torch.ones(tutti.stats()["devices"][0]["memory_bytes"] // 8 // 3, device="tutti").cumsum(0)
    assert_matches_cpu(lambda device: deep_mlp(device, rows=512))
    assert "sparing memory" in tutti.explain()
    assert ballast[-1].item() == len(ballast)


@pytest.mark.one_in(5)
@pytest.mark.parametrize(
    ("devices", "strategy"), [("1xsim", "auto"), *(("3xsim", s) for s in ("data", "pipeline", "tensor"))]
)
@pytest.mark.parametrize("name", WORKLOADS)
def test_under_ever_tighter_caps_a_job_matches_until_it_is_refused(name, devices, strategy, float64):
    def program(device):
        job = WORKLOADS[name](device, small=True)
        batches = [[torch.cat([tensor] * 4) for tensor in job.batch(index)] for index in range(3)]
        return [job.step(*batch) for batch in batches], job.models.state_dict()

    expected = on_cpu(program("cpu"))
    start(devices, strategy=strategy)
    with pytest.raises(tutti.OutOfMemoryError, match="Nothing was changed"):
        for _ in range(20):
            torch.testing.assert_close(on_cpu(program("tutti")), expected, rtol=1e-6, atol=1e-8)
            start(devices, int(0.7 * peak()), strategy)
