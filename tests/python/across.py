"""Checks that run on rank 0 of a pool of several machines. test_machines.py asks for them by name."""

import json
import os
import tempfile
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tutti
from cluster import answer
from parity import assert_matches_cpu, on_cpu, shares
from workloads import WORKLOADS, mlp

KEPT_JOBS = {}


def machine_of(device):
    return device["name"].partition("/")[0]


def by_machine(field):
    totals = {}
    for device in tutti.stats()["devices"]:
        totals[machine_of(device)] = totals.get(machine_of(device), 0) + device[field]
    return list(totals.values())


def last_device():
    return len(tutti.stats()["devices"]) - 1


def train(name, device, steps=4, small=True):
    job = WORKLOADS[name](device, small=small)
    losses = [job.step(*job.batch(index)) for index in range(steps)]
    return {"losses": losses, "state": job.models.state_dict(), "grads": [p.grad for p in job.models.parameters()]}


def job_matches(name, strategy):
    tutti.configure(strategy=strategy)
    assert_matches_cpu(lambda device: train(name, device))
    if strategy not in ("data", "pipeline", "tensor"):
        return
    assert tutti.stats()["strategy"] == strategy
    # Its small form has two features, and so no third piece.
    working = 2 if (name, strategy) == ("shared_head", "tensor") else len(shares())
    assert sum(share > 0 for share in shares()) >= working, shares()


def full_size_job_matches(name, strategy):
    """Returns each machine's share of the arithmetic."""
    tutti.configure(strategy=strategy)
    assert_matches_cpu(lambda device: train(name, device, steps=2, small=False), atol=1e-7)
    return [flops / sum(by_machine("flops")) for flops in by_machine("flops")]


def the_same_plan_gives_the_same_bits():
    first, second = (on_cpu(train("language_model", "tutti")) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def views_random_numbers_and_dtypes_cross():
    def program(device):
        x = torch.randn(6, 4, 5, 3).to(device).contiguous(memory_format=torch.channels_last)
        y = (x.transpose(0, 2)[1:4] * 2).cumsum(2)
        y[:, 1] += 1
        dtypes = [x > 0, x.to(torch.bfloat16) + 1, x.long().sum(1), torch.view_as_complex(x[..., :2].contiguous()) * 1j]
        return y, dtypes, x[:0] + 1, x.sum().expand(6, 2) + x[:, :2, 0, 0], x.nonzero()

    assert_matches_cpu(program)
    drawn = []
    for strategy in ("data", "single"):
        tutti.configure(strategy=strategy)
        torch.manual_seed(1)
        drawn.append((torch.ones(12, 50).to("tutti") * torch.rand(12, 50, device="tutti")).cpu())
    assert torch.equal(*drawn)


def a_bad_label_on_any_machine_drops_the_update_on_all(strategy):
    tutti.configure(strategy=strategy)

    def program(device):
        model = nn.Sequential(nn.Embedding(9, 64), mlp(64, 128, 128, 128, 5)).to(device)
        adam = torch.optim.Adam(model.parameters())

        def step(ids, labels):
            adam.zero_grad()
            loss = F.cross_entropy(model(ids.to(device)), labels.to(device))
            loss.backward()
            adam.step()
            tutti.synchronize()

        ids, labels = torch.arange(12) % 9, torch.arange(12) % 5
        for _ in range(3):
            step(ids, labels)
        for row in (0, 6, 11) if device == "tutti" else ():
            for bad in [
                (ids.index_fill(0, torch.tensor(row), 9), labels),
                (ids, labels.index_fill(0, torch.tensor(row), 5)),
            ]:
                with pytest.raises(tutti.Error, match=r"on node\d/\w+:\d failed: .*called at .*across.py") as caught:
                    step(*bad)
                assert type(caught.value) is tutti.Error
                # The host's counters are not rewound.
                for state in adam.state.values():
                    state["step"].fill_(3)
        step(ids, labels)
        return model.state_dict(), [state["exp_avg"] for state in adam.state.values()]

    assert_matches_cpu(program)


def a_plan_is_made_once_and_what_is_dropped_is_freed():
    job = WORKLOADS["dense_autoencoder"]("tutti", small=True)
    peaks = []
    for _ in range(3):
        tutti.reset_stats()
        for index in range(10):
            job.step(*job.batch(index)).item()
        peaks.append(by_machine("peak_bytes")[-1])
    assert tutti.stats()["plans_built"] == 0
    assert 0 < peaks[2] <= 1.2 * peaks[1]


def a_plan_takes_new_sizes():
    def program(device):
        layer, outputs = nn.Linear(8, 8).to(device), []
        for length in (24, 24, 36, 48, 60, 72, 84):
            if length == 60:
                tutti.reset_stats()
            outputs.append(layer(torch.randn(12, length, 8).to(device)).mean(0).cpu())
        return outputs

    assert_matches_cpu(program, rtol=1e-5, atol=1e-6)
    assert tutti.stats()["plans_built"] == 0


def an_upload_goes_only_where_it_is_needed():
    x = torch.randn(1200, 1000)
    torch.testing.assert_close(x.to("tutti").sum(1).cpu(), x.sum(1))
    assert 0.1 * x.nbytes < tutti.stats()["devices"][-1]["peak_bytes"] < 0.75 * x.nbytes


def a_pinned_layer_runs_on_its_machine():
    def program(device):
        model = mlp(8, 16, 4).to(device)
        if device == "tutti":
            tutti.place(model, last_device())
        model(torch.randn(6, 8).to(device)).square().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    tutti.configure(strategy="auto")
    assert_matches_cpu(program)
    assert shares()[-1] > 0.5


def the_observers_cover_every_machine():
    train("dense_autoencoder", "tutti")
    tutti.synchronize()
    devices = tutti.stats()["devices"]
    assert all(each[field] > 0 for each in devices for field in ("flops", "busy_seconds", "peak_bytes", "bytes_sent"))
    with tempfile.TemporaryDirectory() as folder:
        tutti.report(Path(folder, "report"))
        tutti.trace(Path(folder, "trace"))
        page, trace = Path(folder, "report").read_text(), json.loads(Path(folder, "trace").read_text())
    assert all(device["name"] in text for device in devices for text in (page, tutti.explain()))
    assert len({event["tid"] for event in trace["traceEvents"] if event.get("dur", 0) > 0}) >= len(devices)
    return [device["name"] for device in devices]


def live_tensors_move_to_a_new_pool(own):
    def program(device):
        job = WORKLOADS["twin_models"](device, small=True)
        for index, devices in enumerate([own, "3xcpu", own]):
            if device == "tutti":
                tutti.configure(devices=devices)
            job.step(*job.batch(index))
        return job.models.state_dict()

    assert_matches_cpu(program)


def global_flags_reach_the_workers():
    x = tutti.place(torch.zeros(4), last_device())
    for _ in range(2):
        x.put(torch.tensor([1]).to("tutti"), torch.ones(1).to("tutti")).cpu()
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(tutti.Error, match=r"on node[1-9].* does not have a deterministic"):
            x.put(torch.tensor([1]).to("tutti"), torch.ones(1).to("tutti")).cpu()
    finally:
        torch.use_deterministic_algorithms(False)


def devices_after_configuring(settings):
    """Each one's MiB. What was on the old ones must have come along."""
    x = tutti.place(torch.arange(4.0), last_device()) + 1
    tutti.synchronize()
    tutti.configure(**settings)
    assert (x * 2).tolist() == [2, 4, 6, 8]
    job_matches("twin_models", "data")
    return {device["name"]: device["memory_bytes"] / 2**20 for device in tutti.stats()["devices"]}


def a_refused_setting_leaves_the_pool_as_it_was():
    job_matches("twin_models", "data")
    before = [device["name"] for device in tutti.stats()["devices"]]
    with pytest.raises(tutti.Error, match="is a mesh of 21 devices"):
        tutti.configure(devices="2xsim", strategy="data=7,tensor=3")
    job_matches("twin_models", "data")
    assert [device["name"] for device in tutti.stats()["devices"]] == before


def a_steady_run_takes_few_bytes_to_ask_for():
    job = WORKLOADS["language_model"]("tutti", small=True)
    for index in range(6):
        tutti.reset_stats()
        job.step(*job.batch(index)).item()
    tensors, workers = 3 * len(list(job.models.parameters())), len(by_machine("flops")) - 1
    assert tensors < tutti.stats()["control_bytes"] / workers < 40 * tensors


def one_step(name, strategy):
    """Of a job that is kept, and so has its plans after a few."""
    tutti.configure(strategy=strategy)
    if (name, strategy) not in KEPT_JOBS:
        KEPT_JOBS[name, strategy] = WORKLOADS[name]("tutti", small=True)
    KEPT_JOBS[name, strategy].step(*KEPT_JOBS[name, strategy].batch(0))


def buckets_of_uneven_shards_match():
    def program(device):
        model = nn.Sequential(mlp(7, 301, 13), nn.BatchNorm1d(13), mlp(13, 1027, 515, 5)).to(device)
        adam = torch.optim.Adam(model.parameters(), eps=1e-3)
        for x in torch.randn(3, 37, 7):
            adam.zero_grad()
            (model(x.to(device)).amax(0).sum() + model(x.to(device)).square().mean()).backward()
            adam.step()
        return model.state_dict()

    assert_matches_cpu(program)


def the_script_sees_no_ranks():
    assert not {"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR"} & set(os.environ)
    assert not torch.distributed.is_initialized()


def a_pause_does_no_harm(timeout, pause):
    x = tutti.place(torch.arange(4.0), last_device()) + 1
    tutti.synchronize()
    tutti.configure(timeout=timeout)
    time.sleep(pause)
    tutti.configure(timeout=120)
    assert (x * 2).tolist() == [2, 4, 6, 8]


def a_model_larger_than_one_machine_trains():
    """Returns the bytes of its state, and each machine's peak and cap."""

    def program(device):
        model = mlp(*[256] * 9).to(device)
        adam = torch.optim.Adam(model.parameters())
        for x in torch.randn(3, 16, 256):
            adam.zero_grad()
            F.mse_loss(model(x.to(device)), x.to(device)).backward()
            adam.step()
        return model.state_dict()

    tutti.configure(strategy="single")
    with pytest.raises(tutti.OutOfMemoryError, match="on node0/"):
        on_cpu(program("tutti"))
    tutti.configure(strategy="auto")
    tutti.reset_stats()
    assert_matches_cpu(program)
    return 3 * 8 * (256 * 256 + 256) * 8, by_machine("peak_bytes"), by_machine("memory_bytes")


def strategy_of(layers, width, rows):
    """Returns it, and the bytes that crossed in a step as a share of the parameters'."""
    torch.set_default_dtype(torch.float32)
    tutti.configure(strategy="auto")
    model = mlp(*[width] * (layers + 1)).to("tutti")
    sgd = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        tutti.reset_stats()
        sgd.zero_grad()
        model(torch.randn(rows, 8).to("tutti").repeat(1, width // 8)).square().mean().backward()
        sgd.step()
    return tutti.stats()["strategy"], sum(by_machine("bytes_sent")) / sum(p.nbytes for p in model.parameters())


def handle(request):
    name, *args = request
    try:
        torch.set_default_dtype(torch.float64)
        tutti.configure(strategy="data")
        tutti.reset_stats()
        result = globals()[name](*args)
        tutti.synchronize()
        return {"result": result}
    except (Exception, pytest.fail.Exception):
        return {"error": traceback.format_exc()}


if __name__ == "__main__":
    answer(handle)
