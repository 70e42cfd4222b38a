"""What a stall, a Ctrl-C and a failed op tell the user."""

import inspect
import json
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import injection
import interrupted
import tutti

pytestmark = pytest.mark.own_pool


@pytest.fixture(autouse=True)
def sim_pool():
    tutti.configure(devices="2xsim", strategy="auto")
    yield
    injection.reset()
    tutti.configure(timeout=120)


def settled(tensor, index):
    result = tutti.place(tensor.to("tutti") * 1, index)
    tutti.synchronize()
    return result


def stall_report(tensor, nth):
    tutti.configure(timeout=0.5)
    injection.inject(injection.STALL, nth)
    with pytest.raises(tutti.DeviceError, match=r"no device has made progress for 0\.5 s") as raised:
        tensor.cpu()
    injection.reset()
    tutti.configure(timeout=120)
    return str(raised.value)


def test_a_stuck_op_is_named_and_its_link_is_not_blamed():
    x, y = settled(torch.eye(8), 1), settled(torch.eye(8), 0)
    # The second copy has its source, and only queues behind the first.
    reports = set()
    # The trial of each of the two links takes three turns, which may come before the matmul's.
    for nth in range(1, 8):
        result = tutti.place(tutti.place(tutti.place(x @ x, 1) @ y, 0) @ x, 0)
        reports.add(stall_report(result, nth))
        assert torch.equal(result.cpu(), torch.eye(8))
    pattern = r"sim:0 waits for the copy .*; sim:1 is in or before aten::mm; raise TUTTI_TIMEOUT"
    assert any(re.search(pattern, report) for report in reports), reports


def test_a_stuck_upload_or_read_is_named():
    x = settled(torch.ones(3), 1)
    assert "stuck is a copy from sim:1 to the host" in stall_report(x, 1)
    assert re.search(r"stuck is .*copy of \w+\[5\].* host", stall_report(tutti.place(torch.ones(5), 0) * 2, 1))


def test_a_late_error_names_the_device_and_a_short_range_of_ops():
    x = settled(torch.eye(8), 1)
    for _ in range(200):
        x = tutti.place(x @ x, 1)
    injection.inject(injection.LATE_ERROR, 151)
    with pytest.raises(tutti.DeviceError, match=r"What is on a failed device is lost") as raised:
        x.cpu()
    found = re.match(r"tutti: sim:1 failed in one of the (\d+) ops from \S+ to \S+: .*assert", str(raised.value))
    assert found, raised.value
    assert 3 <= int(found[1]) <= 64


def test_a_failed_allocation_names_the_device_the_size_and_the_largest_tensors():
    # On one device there is no smaller plan to try.
    tutti.configure(devices="sim:1")
    x = settled(torch.ones(512, 256), 0)
    (x @ x.T).cpu()
    injection.inject(injection.OUT_OF_MEMORY, 1)
    pattern = r"aten::mm on sim:1 failed: .*allocate 1024\.00 KiB.*largest tensors are \w+\[512, 512\].*smaller batch"
    with pytest.raises(tutti.OutOfMemoryError, match=pattern):
        (x @ x.T).cpu()
    assert (x @ x.T)[0, 0].item() == 256


@pytest.mark.parametrize("devices", ["2xcpu", "2xsim"])
@pytest.mark.parametrize(
    ("op", "call"),
    [
        ("nll_loss", lambda x, ids: F.cross_entropy(x, ids)),
        ("embedding", lambda x, ids: F.embedding(ids, x)),
        ("gather", lambda x, ids: x.gather(1, ids[:, None])),
        ("index", lambda x, ids: x[ids]),
    ],
)
def test_a_bad_index_is_reported_with_its_op_and_the_users_line(devices, op, call):
    tutti.configure(devices=devices, strategy="data")
    x, good = torch.randn(4, 3), torch.tensor([0, 2, 1, 1])
    call(x.to("tutti"), good.to("tutti")).cpu()
    line = inspect.getsourcelines(call)[1]
    pattern = rf"::{op}\S* on {devices[2:]}:\d failed: .* \(called at {re.escape(__file__)}:{line}\)"
    with pytest.raises(tutti.Error, match=pattern):
        call(x.to("tutti"), torch.tensor([0, 2, 1, 9]).to("tutti")).cpu()
    torch.testing.assert_close(call(x.to("tutti"), good.to("tutti")).cpu(), call(x, good))


def test_ctrl_c_ends_every_wait_and_the_process_exits():
    result = subprocess.run(
        [sys.executable, interrupted.__file__], capture_output=True, text=True, timeout=400, check=True
    )
    outcomes = json.loads(result.stdout)
    assert {name: (outcome["said"], outcome["code"]) for name, outcome in outcomes.items()} == {
        wait.__name__: ("interrupted", 7) for wait in interrupted.WAITS
    }, result.stderr
    # Left alone, each would take minutes.
    assert all(outcome["answer_seconds"] < 5 and outcome["exit_seconds"] < 30 for outcome in outcomes.values())
