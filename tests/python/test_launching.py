"""What launches work, what is planned again, and what stays in memory."""

import json

import pytest
import torch
from torch import nn, optim

import tutti
from parity import run_script
from workloads import descend, mlp

pytestmark = pytest.mark.own_pool


def graphs_run():
    return tutti.stats()["graphs_run"]


def test_recording_runs_nothing_and_a_read_runs_only_what_it_needs():
    x = torch.ones(64, 64).to("tutti")
    cheap, costly = x + 1, x @ x
    assert graphs_run() == 0
    assert cheap[0, 0].item() == 2
    assert sum(device["flops"] for device in tutti.stats()["devices"]) < 64**3
    assert costly[0, 0].item() == 64
    assert cheap[1, 1].item() == 2
    assert graphs_run() == 2


def test_a_dropped_result_is_never_computed():
    torch.ones(4, device="tutti").exp()
    tutti.synchronize()
    assert graphs_run() == 0


def test_an_op_keeps_the_default_dtype_that_it_was_recorded_under(float64):
    roots = torch.arange(9).to("tutti").sqrt()
    torch.set_default_dtype(torch.float32)
    assert torch.equal(roots.cpu(), torch.arange(9.0).double().sqrt())


def test_forward_passes_that_are_dropped_do_not_keep_their_uploads():
    model, x = nn.Linear(1024, 1).to("tutti"), torch.ones(1024, 1024)
    for _ in range(100):
        model(x.to("tutti"))
    assert tutti.stats()["devices"][0]["peak_bytes"] < 40 * x.nbytes


def test_a_running_total_that_is_not_read_does_not_keep_every_batch():
    x, total = torch.ones(1024, 1024).to("tutti"), torch.zeros((), device="tutti")
    for step in range(100):
        scores = x * step
        total += scores.mean()
        assert scores.max().item() == step
    assert sum(device["peak_bytes"] for device in tutti.stats()["devices"]) < 30 * x.nbytes
    assert total.item() == pytest.approx(sum(range(100)))


def test_a_cloned_slice_does_not_keep_what_it_was_cut_from():
    x = torch.ones(1024, 1024).to("tutti")
    rows = [(x * step)[-1].clone() for step in range(30)]
    tutti.synchronize()
    assert sum(device["peak_bytes"] for device in tutti.stats()["devices"]) < 8 * x.nbytes
    assert [row[0].item() for row in rows] == list(range(30))


def test_accumulated_gradients_are_added_as_they_come():
    tutti.configure(devices="cpu")
    layer = nn.Linear(1024, 1024).to("tutti")
    for _ in range(16):
        layer(torch.ones(2, 1024).to("tutti")).sum().backward()
    assert layer.weight.grad.max().item() == 32
    assert tutti.stats()["devices"][0]["peak_bytes"] < 4 * layer.weight.nbytes


def test_a_long_chain_of_reshaped_copies():
    x = torch.arange(16.0).to("tutti")
    for _ in range(10_000):
        x = x.view(4, 4).clone().view(-1).clone()
    assert x.tolist() == list(range(16))


def test_a_result_of_overlapping_windows_has_the_cpu_s_strides():
    for size in (2, 7):
        cpu, ours = (torch.ones(8).to(device).unfold(0, size, 1).relu() for device in ("cpu", "tutti"))
        assert ours.stride() == cpu.stride()


def test_an_upload_copies_at_the_call():
    host = torch.zeros(5)
    doubled = host.to("tutti", non_blocking=True) * 2
    host += 1
    assert doubled.tolist() == [0] * 5


@pytest.mark.parametrize("read", [False, True])
def test_a_step_is_one_graph_with_or_without_an_optimizer(read):
    model = mlp(5, 8, 3).to("tutti")
    sgd = optim.SGD(model.parameters(), lr=0.1)

    def by_hand():
        with torch.no_grad():
            for p in model.parameters():
                p -= 0.1 * p.grad

    for update in (sgd.step, by_hand):
        tutti.reset_stats()
        for _ in range(10):
            model.zero_grad()
            loss = model(torch.randn(6, 5).to("tutti")).square().mean()
            loss.backward()
            update()
            if read:
                loss.item()
        tutti.synchronize()
        assert graphs_run() == 10
        assert tutti.stats()["plans_built"] <= 3


def test_a_read_after_a_backward_pass_launches_that_too():
    model = mlp(5, 8, 3).to("tutti")
    loss = model(torch.randn(6, 5).to("tutti")).square().mean()
    loss.backward()
    tutti.reset_stats()
    assert not loss.isnan()
    for parameter in model.parameters():
        parameter.grad.cpu()
    assert graphs_run() == 1


def test_a_late_read_of_the_last_loss_does_not_cut_the_next_pass():
    model = mlp(5, 8, 3).to("tutti")
    first = model(torch.randn(6, 5).to("tutti")).square().mean()
    first.backward()
    second = model(torch.randn(6, 5).to("tutti")).square().mean()
    tutti.reset_stats()
    first.item()
    model[0].weight.grad.cpu()
    assert graphs_run() == 1
    second.backward()
    second.item()
    assert graphs_run() == 2


@pytest.mark.parametrize("backward", [False, True])
def test_a_long_loop_with_no_step_launches_by_itself_and_repeats_its_plans(backward):
    model = mlp(5, 8, 3).to("tutti")
    total = torch.zeros((), device="tutti")
    for _ in range(3000):
        with torch.set_grad_enabled(backward):
            loss = model(torch.ones(6, 5).to("tutti")).sum()
        if backward:
            loss.backward()
        total += loss.detach()
    assert graphs_run() >= 4
    assert tutti.stats()["plans_built"] <= 3
    torch.testing.assert_close(total.cpu(), 3000 * loss.detach().cpu(), rtol=1e-3, atol=0)


@pytest.mark.own_pool
def test_checks_of_integers_that_are_still_on_the_host_need_no_launch():
    tutti.configure(devices="2xsim", strategy="auto")
    tutti.reset_stats()
    tokens = torch.arange(12).view(3, 4).to("tutti")
    mask = torch.ones_like(tokens)
    mask[1] = 0
    assert mask.T[2].tolist() == [1, 0, 1]
    assert (bool((tokens < 0).any()), (tokens.T * mask.T).sum(1).tolist()) == (False, [8, 10, 12, 14])
    assert tutti.stats()["graphs_run"] == 0
    assert (tokens * mask * 0.5).sum().item() == 22
    assert tutti.stats()["graphs_run"] == 1


def test_ops_that_each_read_leaves_pending_do_not_change_its_plan():
    x, left = torch.ones(4, device="tutti"), torch.zeros(4, device="tutti")
    for step in range(80):
        if step == 4:
            tutti.reset_stats()
        left = left + 1
        y = x
        for _ in range(2000):
            y = -y
        y.cpu()
    assert tutti.stats()["plans_built"] == 0


def test_the_plan_cache_is_bounded():
    def plans_for(lengths):
        tutti.reset_stats()
        for length in lengths:
            torch.ones(3, device="tutti").roll(length).sum().item()
        return tutti.stats()["plans_built"]

    assert plans_for(range(2, 1002)) >= 900
    assert plans_for(range(902, 1002)) == 0
    assert plans_for(range(2, 102)) == 100


def test_auto_keeps_small_work_on_one_device():
    tutti.configure(strategy="auto")
    for rows, strategy in ((4, "single"), (8192, "data")):
        model = mlp(128, 128, 128).to("tutti")
        descend(model(torch.randn(rows, 128).to("tutti")).sum(), optim.SGD(model.parameters()))
        assert tutti.stats()["strategy"] == strategy


def test_the_memory_that_measuring_the_devices_takes_is_given_back(tmp_path):
    result = run_script(
        """
        import torch, tutti

        def kib():
            return int(open("/proc/self/status").read().partition("RssAnon:")[2].split()[0])

        before = kib()
        tutti.stats()
        print(kib() - before)
        """,
        TUTTI_DEVICES="2xcpu",
        TUTTI_ASSUME="",
        XDG_CACHE_HOME=str(tmp_path),
    )
    assert any((tmp_path / "tutti").iterdir()), result.stderr
    assert int(result.stdout) < 48 << 10


def test_memory_is_flat_and_a_steady_step_takes_no_fresh_pages():
    result = run_script(
        """
        import json, resource, torch, tutti

        def usage():
            resident_pages = int(open("/proc/self/statm").read().split()[1])
            return resident_pages * resource.getpagesize(), resource.getrusage(resource.RUSAGE_SELF).ru_minflt

        model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 8)).to("tutti")
        adam = torch.optim.Adam(model.parameters())
        x, growth = torch.randn(64, 256), []
        for read in (True, False):
            for step in range(2100):
                if step == 100:
                    before = usage()
                adam.zero_grad()
                loss = model(x.to("tutti")).square().mean()
                loss.backward()
                adam.step()
                if read:
                    loss.item()
            growth.append([now - then for now, then in zip(usage(), before)])
        print(json.dumps(growth))
        """,
        TUTTI_DEVICES="2xcpu",
        TUTTI_STRATEGY="data",
    )
    assert result.returncode == 0, result.stderr
    for grown_bytes, page_faults in json.loads(result.stdout):
        assert grown_bytes < 4 << 20
        assert page_faults < 2000
