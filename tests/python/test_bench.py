"""The benchmark's harness, on tiny jobs."""

import os
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch

import agreement
import bench
import forecast
import gpu
import gpu_profile
import report
from gpu_jobs import GPU_JOBS
from machine import count_flops
from measure import Result
from standard_models import JOBS, gpt2_of_size
from workloads import WORKLOADS

pytestmark = pytest.mark.own_pool


def timed(*milliseconds, **fields):
    return Result(milliseconds=list(milliseconds), **{"peak_bytes": 100, "first_step_seconds": 1.0} | fields)


def cells(table):
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines())
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}


def test_table_has_medians_ranges_refusals_and_failures():
    row = {"stock": timed(30, 90, 20), "pipelining": Result(refusal="no"), "fsdp2": timed(1, failure="died")}
    table = report.table({"job": row}, lambda _, result: report.step_time(result))
    assert cells(table) == {"job": {"stock": "30.0 (20.0-90.0)", "pipelining": "-", "fsdp2": "failed"}}


def test_summary_sets_tutti_against_the_fastest_peer_that_finished():
    row = {
        "stock": timed(30, peak_bytes=200),
        "fused": timed(20),
        "fsdp2": timed(1, failure="died"),
        "ddp": timed(40, peak_bytes=400),
        "tutti": timed(10, first_step_seconds=1.5),
        "tutti_one": timed(19),
        "tutti_twice": timed(19.5),
    }
    results = dict.fromkeys(WORKLOADS, row) | {"shared_head": row | {"stock": timed(5)}, "gpt2": row}
    summary = cells(report.summary(results))
    assert list(summary["gpt2"].values()) == ["fused", "2.00", "4.00", "1.90", "1.95", "0.50", "0.25", "+0.50"]
    assert summary["shared_head"]["fastest peer"] == "stock"
    assert summary["geometric mean of the six"]["speed / fastest peer"] == f"{(2**5 * 0.5) ** (1 / 6):.2f}"


def test_chart_has_bars_in_proportion_to_speed():
    run = report.Run("a & b", results={"job": {"stock": timed(30), "fsdp2": Result(failure="x"), "tutti": timed(10)}})
    bars = ElementTree.fromstring(report.draw(run)).findall("{*}g/{*}rect")
    stock, failed, ours = (float(bar.get("width")) for bar in bars)
    assert (failed, ours) == (0, pytest.approx(3 * stock, rel=1e-2))


@pytest.mark.parametrize("loss", [1.1, float("nan")])
def test_a_wrong_loss_is_reported_unless_the_contender_is_inexact(loss):
    row = {"stock": Result(losses=[2, 1]), "ddp": Result(losses=[2, loss]), "tutti": Result(losses=[2, loss])}
    assert bench.complaints({"job": row}) == [f"tutti ended a round of job with the loss {loss:g}, and stock with 1."]


def test_flops_include_attention():
    rows, vocabulary, length, width = 2, 11, 5, 8
    forward = 2 * rows * length * (12 * width * width + 2 * length * width + vocabulary * width)
    assert count_flops(gpt2_of_size("cpu", rows, vocabulary, length, width, heads=2, depth=1)) == 3 * forward


def run_bench(job, contenders, folder, **environment):
    options = f"--small --jobs {job} --contenders {contenders} --tunings 1 --rounds 1 --warmup 1 --steps 3".split()
    command = [sys.executable, bench.__file__, *options, "--json", folder / "out"]
    status = subprocess.run(command, env=os.environ | environment, timeout=300).returncode
    return status, report.Run.load(folder / "out").results[job]


def test_contenders_train_the_job(tmp_path):
    status, results = run_bench("gpt2", "fused ddp ddp_fused fsdp2 pipelining tutti tutti_stock tutti_one", tmp_path)
    assert status == 0

    job = JOBS["gpt2"]("cpu", small=True)
    for index in range(4):
        job.step(*job.batch(index))
    # The last of the data-parallel processes reports the loss of its own half of the batch.
    ids, labels = job.batch(4)
    losses = torch.nn.functional.cross_entropy(job.models["net"](ids).mT, labels, reduction="none")
    for name, result in results.items():
        expected = losses.chunk(2)[1] if name in ("ddp", "ddp_fused", "fsdp2") else losses
        assert result.losses == [pytest.approx(expected.mean().item(), rel=1e-5)], name


def test_the_others_go_on_after_a_failure_and_tuttis_fails_the_run(tmp_path):
    status, results = run_bench("shared_head", "tutti pipelining stock", tmp_path, TUTTI_DEVICES="2xnothing")
    assert status == 1
    assert "2xnothing" in results["tutti"].failure
    assert results["pipelining"].refusal
    assert len(results["stock"].milliseconds) == 1


def test_a_forecast_gains_from_more_devices_and_faster_links():
    job = WORKLOADS["dense_autoencoder"]("tutti", small=True)
    job.step(*job.batch(0))
    slow = forecast.Pool(flops=1e6, link_rate=1e4)
    pools = [slow, replace(slow, devices=4), replace(slow, devices=4, link_rate=1e9)]
    (alone, plan, *_), (linked_slowly, *_), (linked_well, *_) = forecast.predict(job, 4, pools)
    assert plan == "single"
    assert alone > 4 * count_flops(WORKLOADS["dense_autoencoder"]("cpu", small=True)) / slow.flops
    assert alone / 4 <= linked_well < alone / 2
    assert linked_well < linked_slowly <= alone


def test_a_profile_counts_overlapping_kernels_once_and_copies_as_idle():
    spans = [("gpu_memcpy", "copy", 0, 1000), ("kernel", "a", 1000, 4000), ("kernel", "b", 2000, 1000)]
    spans += [("kernel", "a", 8000, 2000), ("cuda_runtime", "launch", 0, 50000)]
    events = [dict(zip(("cat", "name", "ts", "dur"), span, strict=True)) for span in reversed(spans)]
    profile = gpu_profile.summarise(events, steps=2)
    assert (profile.launches, profile.kernel_milliseconds, profile.busy_share) == (1.5, 3, 0.6)
    assert profile.by_name[0] == ("a", 1, 3)


@pytest.mark.parametrize(
    ("losses", "is_wrong"), [([4, 3.01, 9], False), ([4, 4, 2], True), ([4, 3, float("nan")], True)]
)
def test_a_gpu_timing_counts_only_with_stocks_first_losses(losses, is_wrong):
    timings = [gpu.Timing("job", "tutti", {}, losses=losses), gpu.Timing("job", "stock", {}, losses=[4, 3, 2])]
    assert bool(gpu.complaints(timings)) == is_wrong


def test_agreement_notices_one_small_wrong_gradient():
    def numbers(bias):
        return agreement.Numbers(torch.ones(4).numpy(), [torch.arange(1e4).numpy() / 1e4, bias.numpy()], bias.numpy())

    right, tolerance = numbers(torch.ones(3)), agreement.TOLERANCES["bfloat16"]._replace(update=1e9)
    assert agreement.agrees("right", numbers(torch.ones(3) * 1.01), right, tolerance)
    assert not agreement.agrees("wrong", numbers(torch.ones(3) * 1.2), right, tolerance)
    assert not agreement.agrees("nan", numbers(torch.ones(3) * torch.nan), right, tolerance)


@pytest.mark.parametrize("name", ["gpt2_as_usual", "resnet50", "lora_8b", "one_volume"])
def test_gpu_jobs_start_from_the_same_full_rank_weights_on_any_device(name):
    ours, stock = (GPU_JOBS[name](device, small=True).models.state_dict() for device in ("tutti", "cpu"))
    torch.testing.assert_close(ours, stock, check_device=False)
    largest = max(stock.values(), key=torch.numel).flatten(1)
    assert torch.linalg.matrix_rank(largest) == min(largest.shape)
    assert largest.var() * largest.size(1) == pytest.approx(1, rel=0.1)
