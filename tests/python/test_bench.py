"""The benchmark's harness, on tiny jobs."""

import json
import subprocess
import sys

import pytest

import bench
from measure import Result
from workloads import WORKLOADS

pytestmark = pytest.mark.own_pool


def rounds(*milliseconds, loss=1.0):
    return [Result(time, loss) for time in milliseconds]


def test_table_has_medians_ranges_and_speedups():
    lines = bench.table({"job": {"stock": rounds(30, 90, 20), "tutti": rounds(10, 12, 50)}}).splitlines()
    header, _, row = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    assert header == ["job", "stock", "tutti", "vs stock"]
    assert row == ["job", "30.0 (20.0-90.0)", "12.0 (10.0-50.0)", "2.50x"]


@pytest.mark.parametrize("loss", [1.1, float("nan")])
def test_a_wrong_loss_is_reported_unless_the_contender_is_inexact(loss):
    results = {"job": {"stock": rounds(1), "ddp": rounds(1, loss=loss), "tutti": rounds(1) + rounds(1, loss=loss)}}
    assert bench.wrong_losses(results) == [f"tutti ended job with the loss {loss:g}, and stock with 1."]


@pytest.mark.parametrize("contender", ["fused", "ddp", "tutti"])
def test_contender_trains_the_job(contender, tmp_path):
    options = f"--small --jobs shared_head --contenders {contender} --rounds 1 --warmup 1 --steps 2".split()
    subprocess.run([sys.executable, bench.__file__, *options, "--json", tmp_path / "out"], check=True, timeout=300)
    (result,) = json.loads((tmp_path / "out").read_text())["shared_head"][contender]

    job = WORKLOADS["shared_head"]("cpu", small=True)
    for index in range(2):
        job.step(*job.batch(index))
    # DDP's first process reports the loss of its own half of the batch.
    batch = [tensor.chunk(2)[0] if contender == "ddp" else tensor for tensor in job.batch(2)]
    assert result["loss"] == pytest.approx(job.step(*batch).item(), rel=1e-5)
