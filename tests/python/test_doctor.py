"""`tutti doctor` on healthy and faulty pools, and with a child that crashes or hangs."""

import json
import subprocess
import sys
import textwrap

import pytest
import torch

import tutti
from tutti import _checkup, _doctor
from tutti._cli import main

pytestmark = pytest.mark.own_pool


@pytest.fixture
def doctor(monkeypatch, capsys):
    def run(*options, **settings):
        for name, value in settings.items():
            monkeypatch.setenv(f"TUTTI_{name.upper()}", value)
        status = main(["doctor", "--json", *options])
        findings = json.loads(capsys.readouterr().out)
        assert status == (1 if findings["problems"] else 0)
        assert findings["ok"] == (status == 0)
        return findings

    return run


@pytest.fixture
def child(monkeypatch):
    """Puts this source in the place of the child's, after a line that says what it is doing."""

    def replace(source):
        opening = """import sys; print('{"doing": "probing"}', file=open(sys.argv[1], "a"), flush=True)\n"""
        monkeypatch.setattr(_doctor, "CHILD", [sys.executable, "-S", "-c", opening + textwrap.dedent(source)])

    return replace


def test_a_healthy_pool(doctor):
    findings = doctor(devices="2xcpu")
    assert findings["problems"] == []
    assert findings["versions"]["PyTorch"] == torch.__version__
    assert findings["iommu"] in ("off", "passthrough", "translating")
    assert [device["name"] for device in findings["devices"]] == ["cpu:0", "cpu:1"]
    assert [run["strategy"] for run in findings["training"] if run["ok"]] == ["single", "data", "pipeline", "tensor"]
    assert _doctor.as_text(findings).endswith("No problem found.")


def test_a_bad_link_is_named_and_training_goes_around_it(doctor):
    findings = doctor(devices="2xsim", sim_fault="zeros:1>0")
    assert {(link["from"], link["to"]): (link["verdict"], link["direct"]) for link in findings["links"]} == {
        ("host", "sim:0"): (None, False),
        ("host", "sim:1"): (None, False),
        ("sim:0", "sim:1"): ("works", True),
        ("sim:1", "sim:0"): ("delivers zeros", False),
    }
    assert all(link["bytes_per_second"] > 0 for link in findings["links"])
    assert [run["ok"] for run in findings["training"]] == [True] * 4
    (problem,) = findings["problems"]
    assert "sim:1 to sim:0 delivers zeros" in problem
    assert "  a direct copy delivers zeros, so it goes through the host" in _doctor.as_text(findings)


def test_a_link_that_stalls_after_its_check(doctor):
    findings = doctor(devices="2xsim", sim_fault="stall:1>0@1", timeout="2")
    assert not findings["training"][-1]["ok"]
    assert "sim:1 to sim:0" in findings["problems"][0]


def test_a_bad_setting(doctor):
    findings = doctor(strategy="fastest")
    assert findings["settings"]["TUTTI_STRATEGY"] == "fastest"
    assert "TUTTI_STRATEGY" in findings["problems"][0]


@pytest.mark.parametrize("factor", [0, 1.01, float("nan")])
def test_one_wrong_gradient_is_noticed(factor, monkeypatch):
    stock = torch.optim.SGD.step

    def step(self):
        if (first := self.param_groups[0]["params"][0]).device.type == "tutti":
            first.grad *= factor
        stock(self)

    monkeypatch.setattr(torch.optim.SGD, "step", step)
    news = {}
    _checkup.check_training("data", news.update)
    assert not news["training"][0]["ok"]
    assert "other numbers than the CPU" in news["problems"][0]
    json.dumps(news, allow_nan=False)
    assert tutti.stats()["strategy"] == "data"


def test_a_crash(doctor, child):
    child("import os; print('the driver is unwell', flush=True); os.kill(os.getpid(), 9)")
    assert doctor()["problems"] == [
        "the check was probing, and was ended by signal 9. Its last output was: the driver is unwell"
    ]


@pytest.mark.parametrize("can_die", [True, False])
def test_a_hang(can_die, doctor, child, monkeypatch):
    child("import signal; signal.pause()")
    survivors = []
    if not can_die:
        monkeypatch.setattr(subprocess.Popen, "kill", lambda self: survivors.append(self))
    try:
        (problem,) = doctor("--timeout", "0.5")["problems"]
    finally:
        for survivor in survivors:
            survivor.terminate()
            survivor.wait()
    assert "had not finished after 0.5 s" in problem
    assert ("cannot be killed" not in problem) == can_die


@pytest.mark.parametrize("seconds", ["0", "nan", "inf", "soon"])
def test_a_bad_deadline_is_refused(seconds, capsys):
    with pytest.raises(SystemExit):
        main(["doctor", "--timeout", seconds])
    assert "is not a number of seconds" in capsys.readouterr().err
