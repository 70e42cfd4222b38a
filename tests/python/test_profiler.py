"""The devices' work in torch.profiler."""

import json
from collections import Counter

import pytest
import torch
from torch.profiler import ProfilerActivity, profile, schedule

import tutti

pytestmark = pytest.mark.own_pool


def training_step():
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)).to("tutti")
    optimizer = torch.optim.SGD(model.parameters())

    def step():
        model(torch.randn(64, 32).to("tutti")).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def on_devices(profiled):
    return {row.key: row for row in profiled.key_averages() if row.key.startswith("tutti/")}


@pytest.mark.parametrize("kind", ["cpu", "sim"])
def test_each_device_has_a_lane_with_its_ops(kind, tmp_path):
    tutti.configure(devices=f"2x{kind}")
    step = training_step()
    step()
    tutti.synchronize()
    with profile() as profiled, torch.profiler.record_function("all"):
        for _ in range(6):
            step()
        tutti.synchronize()
    matmuls = on_devices(profiled)["tutti/aten::addmm"]
    assert matmuls.count == 6 * 2 * 2
    assert matmuls.self_device_time_total > 0 == matmuls.self_cpu_time_total
    assert "Self TUTTI" in profiled.key_averages().table()

    profiled.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    lanes = {(each["pid"], each["tid"]): each["args"]["name"] for each in events if each["name"] == "thread_name"}
    ops = [each for each in events if each["name"] == "tutti/aten::addmm"]
    assert Counter(lanes[op["pid"], op["tid"]] for op in ops) == {f"{kind}:0": 12, f"{kind}:1": 12}
    (whole,) = (each for each in events if each["name"] == "all")
    assert all(whole["ts"] < op["ts"] + op["dur"] / 2 < whole["ts"] + whole["dur"] + 1e5 for op in ops)


def test_a_schedule_gets_the_work_of_its_active_steps():
    tutti.configure(devices="2xcpu")
    step, counts = training_step(), []
    ready = lambda profiled: counts.append(on_devices(profiled)["tutti/aten::addmm"].count)  # noqa: E731
    with profile(schedule=schedule(wait=1, warmup=1, active=2, repeat=2), on_trace_ready=ready) as profiled:
        for _ in range(8):
            step()
            tutti.synchronize()
            profiled.step()
    assert counts == [8, 8]


def test_a_profile_of_the_cpu_alone_has_no_devices():
    with profile(activities=[ProfilerActivity.CPU]) as profiled:
        training_step()()
        tutti.synchronize()
    assert on_devices(profiled) == {}


def test_a_script_that_profiles_cuda_gets_the_pool(python):
    script = """
        import torch
        from torch.profiler import ProfilerActivity, profile

        with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiled:
            y = torch.ones(8, 8).cuda() @ torch.ones(8, 8).cuda()
        print(*(row.key for row in profiled.key_averages() if row.self_device_time_total > 0))
    """
    status, printed, _ = python("-m", "tutti", "run", "train.py", train=script)
    assert (status, printed) == (0, "tutti/aten::mm\n")
