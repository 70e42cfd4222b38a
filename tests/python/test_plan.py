"""`tutti plan` and `tutti.plan`. They need a process in which no pool has started."""

import json
import re

import pytest
import torch

import tutti

pytestmark = pytest.mark.own_pool

GIB = 2**30
# 16 GiB of weights, and 64 GiB with their gradients and Adam's moments.
LARGE = """
    import pickle, sys, torch, tutti

    tutti.configure(host_memory="1000GiB")
    model = torch.nn.Sequential(*[torch.nn.Linear(16384, 16384, device="cuda") for _ in range(16)])
    adam = torch.optim.Adam(model.parameters(), fused=True)
    torch.save(model.state_dict(), "zeros.pt")
    torch.save(model[0].bias.cpu(), "kept.pt")
    torch.save(pickle.loads(pickle.dumps(torch.ones(2))), "data.pt")
    print("the script has begun")
    for step in range(1000):
        try:
            model(torch.randn(64, 16384).cuda()).square().mean().backward()
            adam.step()
        except Exception:
            sys.exit("the end of the first step was taken for an error")
        sys.exit("the script went on")
"""


def test_the_command_gives_a_table_and_a_report_and_keeps_checkpoints(python, tmp_path):
    (tmp_path / "kept.pt").write_text("a real checkpoint")
    options = ["--assume", "rtx4090", "--host-memory", "0", "--report", "plan.html"]
    status, table, errors = python("-m", "tutti", "plan", *options, "train.py", train=LARGE)
    assert status == 0, errors
    assert re.findall(r"^(\d) +(yes|no)", table, re.M) == [("1", "no"), ("2", "no"), ("4", "yes"), ("8", "yes")]
    on_four, on_eight = map(float, re.findall(r"([\d.]+) GiB of 21.5 GiB", table))
    assert 64 / 8 <= on_eight < 64 / 4 <= on_four <= 21.5
    assert "the script has begun" in errors and "the script has begun" not in table
    assert (tmp_path / "kept.pt").read_text() == "a real checkpoint"
    assert not (tmp_path / "zeros.pt").exists() and torch.load(tmp_path / "data.pt").tolist() == [1, 1]
    page = (tmp_path / "plan.html").read_text(encoding="utf-8")
    assert "predicted for 4 GPUs" in page and "<code>15</code>" in page and "measured" not in page


def test_the_command_says_what_is_missing(python):
    options = ["--assume", "h100", "--gpus", "2", "--memory", "8GiB", "--host-memory", "0", "--json"]
    status, answer, _ = python("-m", "tutti", "plan", *options, "train.py", train=LARGE)
    (fit,) = json.loads(answer)
    assert (status, fit["gpus"], fit["fits"], fit["memory_bytes"]) == (1, 2, False, 8 * GIB)
    assert re.search(r"needs [\d.]+ GiB on cuda:\d, which has 8 GiB", fit["details"])


def test_the_first_step_has_every_optimizer_and_every_micro_step(python):
    script = """
        import sys, torch

        models = [torch.nn.Linear(64, 64).cuda(index) for index in (0, 7)]
        optimizers = [torch.optim.SGD(model.parameters()) for model in models]
        scaler = torch.amp.GradScaler()
        for step in range(3):
            for index, (model, optimizer) in enumerate(zip(models, optimizers)):
                for micro_step in range(2):
                    loss = model(torch.randn(8, 64).cuda()).sum()
                    assert torch.isfinite(loss)
                    scaler.scale(loss).backward()
                    print("backward", step, index)
                scaler.step(optimizer)
            scaler.update()
    """
    status, table, errors = python("-m", "tutti", "plan", "--assume", "t4", "train.py", train=script)
    assert status == 0, errors
    assert re.findall("backward (.*)", errors) == ["0 0", "0 0", "0 1", "0 1"]
    assert table.count("yes") == 4


CALLS = """
    import json, torch, tutti, warnings

    seen = {}

    def step(extra=0):
        model = seen["model"] = torch.nn.Linear(32768, 32768, bias=False, device="tutti")
        held = torch.ones(extra, device="tutti")
        mask = (torch.arange(100) % 4).float().to("tutti") == 0
        loss = model(torch.ones(100, 32768).to("tutti")[mask]).sum()
        seen["rows"], seen["loss"] = mask.float().sum().item(), loss.item()
        loss.backward()
        torch.optim.SGD(model.parameters()).step()

    def step_that_reads(optimizer):
        weight = torch.ones(2**28, device="tutti", requires_grad=True)
        (weight * torch.ones(16, 1, device="tutti")).tanh().tanh().sum().backward()
        tutti.synchronize()
        optimizer([weight], fused=True).step()

    def error_of(call):
        try:
            call()
        except (tutti.Error, ZeroDivisionError) as error:
            return str(error)

    (alone,) = tutti.plan(step, assume="h100", gpus=1)
    (beside,) = tutti.plan(lambda: step(2**28), assume="h100", gpus=1)
    model = seen.pop("model")
    # getrusage would count the parent's peak too.
    resident = 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    seen |= {"alone": alone, "beside": beside, "resident": resident}
    for name in ("SGD", "Adam"):
        (seen[name],) = tutti.plan(lambda: step_that_reads(getattr(torch.optim, name)), assume="h100", gpus=1)
    def step_without_update():
        weight = torch.ones(8, device="tutti", requires_grad=True)
        (weight * 2).sum().backward()
        tutti.synchronize()

    with warnings.catch_warnings(record=True) as warned:
        tutti.plan(step_without_update, assume="t4", gpus=1)
    seen["warnings"] = [str(each.message) for each in warned]
    seen["no step"] = error_of(lambda: tutti.plan(lambda: torch.ones(3, device="tutti"), assume="t4"))
    seen["own error"] = error_of(lambda: tutti.plan(lambda: torch.ones(1, device="tutti").item() / 0, assume="t4"))
    seen["later"] = (torch.ones(3, device="tutti") * 2).tolist(), [each["name"] for each in tutti.stats()["devices"]]
    seen["old tensor"] = error_of(lambda: model.weight.cpu())
    print(json.dumps(seen))
"""


def test_the_call_computes_only_what_steers_the_script_and_leaves_a_working_process(python):
    status, printed, errors = python("calls.py", calls=CALLS)
    assert (status, errors) == (0, "")
    seen = json.loads(printed)
    assert (seen["rows"], seen["loss"]) == (25, 0)
    assert seen["resident"] < 2 * GIB
    # The weight and its gradient, and then a tensor that the step never reads.
    assert seen["alone"]["peak_bytes"] == pytest.approx(8 * GIB, rel=0.02)
    assert seen["beside"]["peak_bytes"] - seen["alone"]["peak_bytes"] == GIB
    # The next step has Adam's moments beside its activations, though they are made in a later graph.
    assert seen["Adam"]["peak_bytes"] - seen["SGD"]["peak_bytes"] == pytest.approx(2 * GIB, rel=0.01)
    assert len(seen["warnings"]) == 1 and "updates no weight" in seen["warnings"][0]
    assert "no backward pass" in seen["no step"]
    assert "division by zero" in seen["own error"]
    assert seen["later"] == [[2, 2, 2], ["cpu:0", "cpu:1", "cpu:2"]]
    assert "made under plan()" in seen["old tensor"]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"assume": "h100"}, "must come before the first tensor"),
        ({"assume": "abacus"}, "h100, a100, rtx4090"),
        ({"assume": "cpu"}, "is for GPUs"),
        ({"assume": "t4", "gpus": 0}, "from 1 to 64"),
        ({"assume": "t4", "gpus": []}, "from 1 to 64"),
        ({"assume": "t4", "gpus": "2"}, "numbers of GPUs"),
        ({"assume": "t4", "report": 3}, "the path of a file"),
    ],
)
def test_a_mistake_is_refused_before_the_step_and_costs_no_tensor(options, complaint):
    x = torch.ones(2, device="tutti")
    with pytest.raises(tutti.Error, match=complaint):
        tutti.plan(pytest.fail, **options)
    assert x.tolist() == [1, 1]
