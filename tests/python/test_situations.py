"""The five examples, and the CUDA script that each one's author might have written, against the CPU in float64."""

import functools
import re
import subprocess
import sys

import pytest
import torch

import situations
import tutti
from situations import EXAMPLES, SITUATIONS, STEPS, run, run_example

pytestmark = pytest.mark.own_pool

each_situation = pytest.mark.parametrize("name", SITUATIONS)


@functools.cache
def on_cpu(name, steps=STEPS):
    return run_example(name, "cpu", steps)


@pytest.fixture(scope="module", params=["cpu", "sim"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def mistaken_outcomes(kind, tmp_path_factory):
    file = tmp_path_factory.mktemp("mistaken") / "outcomes.pt"
    subprocess.run([sys.executable, "-m", "tutti", "run", situations.__file__, kind, file], check=True, timeout=600)
    return torch.load(file)


def assert_as_on_cpu(outcome, name, kind):
    expected = on_cpu(name)
    for key in ("parameters", "buffers"):
        torch.testing.assert_close(outcome[key], expected[key], rtol=1e-7, atol=1e-9)
    # The mistaken forms print every step, and the examples only the first and the last.
    each = len(expected["losses"]) // 2
    assert outcome["losses"][:each] + outcome["losses"][-each:] == pytest.approx(expected["losses"], abs=2e-6)
    devices = outcome["stats"]["devices"]
    assert [device["name"] for device in devices] == [f"{kind}:{index}" for index in range(SITUATIONS[name][0])]
    flops = [device["flops"] for device in devices]
    assert min(flops) > 0.1 * sum(flops)
    assert outcome["stats"]["unsplit_ops"] == {}


@each_situation
def test_every_parameter_learns(name, float64):
    for before, after in zip(on_cpu(name, 0)["parameters"], on_cpu(name)["parameters"], strict=True):
        assert (after - before).abs().max() > 1e-5


@each_situation
def test_the_example_has_the_numbers_of_the_cpu_and_every_device_works(name, kind, float64):
    size, strategy, _ = SITUATIONS[name]
    tutti.configure(devices=f"{size}x{kind}", strategy=strategy)
    assert_as_on_cpu(run_example(name, "tutti"), name, kind)


@each_situation
def test_so_does_its_mistaken_form_under_tutti_run(name, kind, mistaken_outcomes, float64):
    assert_as_on_cpu(mistaken_outcomes[name], name, kind)


def test_resident_memory_does_not_grow_with_the_rows_read(tmp_path):
    tutti.configure(devices="4xcpu")
    with open(tmp_path / "rows", "wb") as file:
        file.truncate(2_000_000 * 6144)
    outcome = run(EXAMPLES / "streaming.py", "--data", tmp_path / "rows", "--steps", 200, "--hidden", 4)
    resident = [int(mib) for mib in re.findall(r"(\d+) MiB resident", outcome["output"])]
    # The last eight lines span 210 MiB of rows.
    assert len(resident) == 11
    assert max(resident[-8:]) - resident[-8] < 50


def test_a_file_without_a_whole_batch_is_refused(tmp_path, capsys):
    (tmp_path / "rows").write_bytes(bytes(6144))
    with pytest.raises(SystemExit):
        run(EXAMPLES / "streaming.py", "--data", tmp_path / "rows")
    assert "is not a file with at least 256 rows" in capsys.readouterr().err
