"""The examples of jobs that need several devices, at a small size and beside the CPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

pytestmark = pytest.mark.own_pool

ROOT = Path(__file__).parents[2]
MIB = 2**20


def run(*command, **settings):
    variables = os.environ | {f"TUTTI_{name.upper()}": str(value) for name, value in settings.items()}
    options = {"cwd": Path(__file__).parent, "env": variables, "capture_output": True, "text": True, "timeout": 400}
    result = subprocess.run([*map(str, command)], check=False, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def peaks(output):
    """Each device's, by `explain()`."""
    return [float(size) * MIB for size in re.findall(r"^ +sim:\d +\S+ m?s +(\S+) MiB", output, re.M)]


def test_lora_trains_a_model_that_is_larger_than_either_of_two_cards(tmp_path):
    model_bytes = int(run(sys.executable, "-c", f"import tiny_llama; tiny_llama.save({str(tmp_path)!r})"))
    command = [sys.executable, ROOT / "examples/lora.py", "--model", tmp_path]
    command += ["--dtype", "float32", "--steps", "4", "--batch", "2", "--length", "16"]
    expected = losses(run(*command, "cpu", "--output", tmp_path / "cpu"))
    output = run(*command, "--output", tmp_path / "tutti", devices="2xsim", memory=model_bytes)
    assert len(expected) == 4
    assert losses(output) == pytest.approx(expected, abs=2e-4)
    assert len(peaks(output)) == 2 and model_bytes / 3 < min(peaks(output))
    ours, theirs = (load_file(tmp_path / each / "adapter_model.safetensors") for each in ("tutti", "cpu"))
    assert all(weight.any() for weight in theirs.values())
    # Adam moves a weight by up to its learning rate, however small the gradient.
    torch.testing.assert_close(ours, theirs, rtol=0, atol=5e-4)


def test_one_scan_is_cut_into_slabs():
    command = [sys.executable, ROOT / "examples/scan.py", "--side", 32, "--steps", 4]
    expected = losses(run(*command, "cpu"))
    output = run(*command, devices="4xsim", memory="8MiB")
    assert expected[-1] < expected[0]
    assert losses(output) == pytest.approx(expected, abs=2e-4)
    assert re.search(r"The input \w+\[1, (1, )?32, 32, 32\] is cut along dimension [12]\.", output)
    assert len(peaks(output)) == 4 and min(peaks(output)) > 0.8 * max(peaks(output))


def test_the_transformer_in_cpp_has_the_cpus_losses():
    command = [ROOT / "build/examples/transformer", "--steps", 30, "--batch", 64]
    expected = losses(run(*command, "cpu"))
    output = run(*command, devices="2xsim", strategy="data")
    assert expected[-1] < 0.8 * expected[0]
    assert losses(output) == pytest.approx(expected, abs=2e-3)
    assert "Strategy: data" in output


def test_the_transformer_in_cpp_plans_for_gpus():
    table = run(ROOT / "build/examples/transformer", "--plan", "t4", "--batch", 500000)
    assert re.findall(r"^(\d) +yes", table, re.M) == ["1", "2", "4", "8"]
    seconds = [float(number) / (1000 if unit else 1) for number, unit in re.findall(r" ([\d.]+) (m?)s ", table)]
    assert seconds[3] < seconds[0] / 4
