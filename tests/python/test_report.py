"""`report`, `trace` and `tutti run --report`."""

import inspect
import json
import os
import re
import subprocess
import sys
import time
from collections import OrderedDict
from html.parser import HTMLParser
from itertools import pairwise

import pytest
import torch
from torch import nn

import tutti
from tutti._cli import main
from tutti._reporting import reporting

pytestmark = pytest.mark.own_pool


class Page(HTMLParser):
    """Its tags, its tables' rows, and its findings by topic as (whether it has a remedy, text)."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.rows, self.findings, self.text = set(), set(), [], {}, ""
        self._open = []
        self.feed(path.read_text(encoding="utf-8"))
        assert self._open == []

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)
        if tag == "tr":
            self.rows.append([])
        if tag != "meta":
            self._open.append((tag, dict(attributes), len(self.text)))

    def handle_endtag(self, tag):
        opened, attributes, start = self._open.pop()
        assert opened == tag
        if tag == "td":
            self.rows[-1].append(self.text[start:])
        elif tag == "dt":
            self._topic = self.text[start:], attributes["class"] == "found"
        elif tag == "dd":
            self.findings[self._topic[0]] = self._topic[1], self.text[start:]

    def handle_data(self, data):
        self.text += data

    def found(self):
        # Whether a loop this small waits for its data is a matter of timing.
        return {topic for topic, (has_remedy, _) in self.findings.items() if has_remedy} - {"Waiting for data"}


@pytest.fixture
def report(tmp_path):
    def write():
        tutti.report(tmp_path / "report.html")
        return Page(tmp_path / "report.html")

    return write


@pytest.fixture
def trace(tmp_path):
    def write():
        tutti.trace(str(tmp_path / "trace.json"))
        return json.loads((tmp_path / "trace.json").read_text(encoding="utf-8"))["traceEvents"]

    return write


def network(first="first", last="last"):
    return nn.Sequential(OrderedDict({first: nn.Linear(8, 16), "relu": nn.ReLU(), last: nn.Linear(16, 4)})).to("tutti")


def train(model, steps=6, during=lambda loss: None, after=lambda loss: loss.item()):
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        loss = model(torch.randn(32, 8).to("tutti")).square().mean()
        during(loss)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        after(loss)


def pinned_network():
    tutti.configure(devices="2xsim", strategy="auto")
    model = network()
    tutti.place(model.first, 0)
    tutti.place(model.last, 1)
    return model


def test_a_healthy_loop_with_evaluations_needs_no_remedy(report):
    model = network()

    def evaluate(loss):
        loss.item()
        with torch.no_grad():
            model(torch.ones(8, 8).to("tutti")).sum().item()

    train(model, after=evaluate)
    page = report()
    assert page.found() == set()
    assert "6training steps" in page.text
    assert page.findings["Early reads"][1].startswith("None")


def test_modules_and_traffic_are_where_the_pins_put_them(report):
    train(model := pinned_network())
    rows = {row[0]: row[1:] for row in reversed(report().rows) if row}
    assert rows["first"][:3] == ["sim:0", "on sim:0", f"{4 * sum(p.numel() for p in model.first.parameters())} bytes"]
    assert rows["last"][:2] == ["sim:1", "on sim:1"]
    # The activations go one way and their gradients the other: 32 x 16 floats.
    assert rows["sim:0"][0] == rows["sim:1"][1] == "·"
    assert float(rows["sim:0"][1].removesuffix(" KiB")) == float(rows["sim:1"][0].removesuffix(" KiB")) == 2


def test_an_early_read_is_named_by_its_line(report):
    line = inspect.currentframe().f_lineno + 1
    train(network(), during=lambda loss: loss.item())
    page = report()
    assert page.found() == {"Early reads"}
    assert f"test_report.py:{line} (6 times)" in page.findings["Early reads"][1]
    tutti.reset_stats()
    train(network())
    assert report().found() == set()


def test_an_op_without_a_rule(report):
    kept = []
    train(network(), after=lambda loss: kept.append(torch.pdist(torch.ones(3, 2, device="tutti") * loss.detach())))
    page = report()
    assert "Unsplit ops" in page.found()
    assert "aten::_pdist_forward" in page.findings["Unsplit ops"][1]


def test_ops_that_keep_changing(report):
    kept = []
    train(network(), steps=16, during=lambda loss: kept.append(loss.detach().roll(len(kept))))
    page = report()
    assert page.found() == {"Re-planning"}
    assert "12 came after the first steps" in page.findings["Re-planning"][1]


def test_a_slow_loader(report):
    train(network(), after=lambda loss: (loss.item(), time.sleep(0.02)))
    amount, unit = re.search(r"idle for (\S+) (m?s)", report().findings["Waiting for data"][1]).groups()
    assert float(amount) * (1 if unit == "ms" else 1000) >= 100


def test_devices_without_work(report):
    tutti.configure(strategy="single")
    train(network())
    assert report().findings["Idle devices"][1].startswith("2 of 3 devices")


@pytest.mark.parametrize(
    "name",
    ["<script>alert(1)</script>", "</title></svg><img src=x onerror=a()>", "\"' onload='a &lt; \\", "<!-- 層 🙂"],
)
def test_names_stay_text(name, report, trace):
    train(network())
    plain = report()
    train(model := network(first=name))
    page = report()
    assert (page.tags - {"code"}, page.attributes) == (plain.tags - {"code"}, plain.attributes)
    assert not page.tags & {"script", "link", "img"}
    assert not page.attributes & {"src", "href"}
    assert name in [row[0] for row in page.rows if row]
    assert {event["args"].get("module") for event in trace()} == {None, *dict(model.named_children())} - {"relu"}


def test_the_trace_has_each_devices_ops_in_order(trace):
    train(model := pinned_network())
    events = trace()
    threads = {event["args"]["name"].split()[0]: event["tid"] for event in events if event["name"] == "thread_name"}
    for device, (name, _) in zip(threads.values(), [*model.named_children()][::2], strict=True):
        slices = [event for event in events if event["ph"] == "X" and event["tid"] == device]
        assert all(round(a["ts"] + a["dur"], 3) <= b["ts"] for a, b in pairwise(slices))
        assert {event["cat"] for event in slices} == {"forward", "backward", "update", "exchange"}
        products = [event for event in slices if event["name"] in ("aten::mm", "aten::addmm")]
        assert {(event["cat"], event["args"]["module"]) for event in products} == {
            ("forward", name),
            ("backward", name),
        }
    assert {event["name"] for event in events if event["ph"] == "C"} == {f"{name} predicted memory" for name in threads}


def test_before_anything_has_run(report, trace):
    tutti.configure(devices="5xcpu")
    assert "Nothing has run yet on this pool of 5 devices" in report().text
    assert {event["ph"] for event in trace()} == {"M"}


@pytest.mark.parametrize("write", [tutti.report, tutti.trace])
def test_a_path_that_cannot_be_written(write, tmp_path):
    for path, complaint in [
        (tmp_path / "missing/file", "missing/file.*No such file"),
        (tmp_path / "not \udcff UTF-8/file", "No such file"),
        (tmp_path, "Is a directory"),
        ("/dev/full", "No space left"),
        (f"{tmp_path}/a\0b", "takes the path"),
        (None, "takes the path"),
    ]:
        with pytest.raises(tutti.Error, match=complaint):
            write(path)


SCRIPT = """
import gc, os, torch

def main():
    model = torch.nn.ModuleDict({"my_layer": torch.nn.Linear(4, 4)}).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    model["my_layer"](torch.ones(2, 4).cuda()).sum().backward()
    optimizer.step()

main()
gc.collect()
os.chdir("/")
1 / 0
"""


def test_tutti_run_reports_on_a_script_that_fails(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "tutti", "run", "--report", "out.html", "train.py"]
    variables = os.environ | {"TUTTI_DEVICES": "2xcpu"}
    result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=200)
    assert result.returncode == 1
    assert re.findall(r'File "(.*)"', result.stderr) == [str(tmp_path / "train.py")]
    assert "my_layer" in [row[0] for row in Page(tmp_path / "out.html").rows if row]


@pytest.mark.parametrize(
    ("ending", "can_write", "status"), [(None, True, 0), (7, True, 7), (None, False, 1), (0, False, 1), (7, False, 7)]
)
def test_a_missing_report_changes_only_a_status_of_success(ending, can_write, status, tmp_path):
    path = tmp_path / ("out.html" if can_write else "removed/out.html")
    with pytest.raises(SystemExit) as ended:
        with reporting(str(path)):
            if ending is not None:
                sys.exit(ending)
        sys.exit(0)
    assert (ended.value.code, path.exists()) == (status, can_write)


@pytest.mark.parametrize("name", ["missing/out.html", ""])
def test_tutti_run_refuses_a_bad_path_before_the_script_starts(name, tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["run", "--report", str(tmp_path / name), "train.py"])
    assert "is not a file in a folder that exists" in capsys.readouterr().err


def test_explain_lists_frozen_weights_and_no_activation():
    model = nn.ModuleDict({"frozen": nn.Linear(6, 7, bias=False), "trained": nn.Linear(7, 2, bias=False)}).to("tutti")
    model["frozen"].requires_grad_(False)
    sgd, data = torch.optim.SGD(model["trained"].parameters(), 0.1), torch.randn(9, 6).to("tutti")
    for _ in range(2):
        leaf = torch.randn(9, 7).to("tutti").requires_grad_()
        model["trained"](model["frozen"](data) + leaf).sum().backward()
        sgd.step()
    listed = tutti.explain().split("Parameters:\n")[1].split("\n\n")[0]
    assert sorted(re.findall(r"\w+\.weight|f\d\d\[.*?\]|tensors", listed)) == ["frozen.weight", "trained.weight"]
