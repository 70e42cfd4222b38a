"""Several machines over the real ProcessGroupNCCL, and what becomes of NCCL's failures."""

import re

import pytest
import torch.distributed as dist

import pools
from cluster import free_port

TIMEOUT = 9
SMALL_STEPS = ["train", "gpt2_as_usual", "data", 8, 3, 1, True]


@pytest.fixture
def long_test(request):
    if not request.config.getoption("all_machines"):
        pytest.skip("make test-nodes runs this")


@pytest.fixture
def under_torchrun():
    """The variables that torchrun sets: a store that outlasts the job, and its handling of NCCL's errors."""
    port = free_port()
    _store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
    yield {"MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": True, "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1}


def assert_trains_over_nccl(cluster, request):
    found = cluster.ask(request, seconds=900)
    assert found["working"] == len(cluster.devices)
    assert found["plans_built"] == 0
    assert {"nccl: all-gather", "nccl: send and receive"} >= set(found["counts"]) >= {"nccl: send and receive"}, found
    return found


def assert_ends_cleanly(cluster):
    assert not any(cluster.statuses(30)), cluster.all_errors()
    assert "refused" not in cluster.all_errors()


@pytest.mark.usefixtures("long_test")
@pytest.mark.parametrize("machines", [2, 4])
def test_machines_of_eight_gpus_train_gpt2(machines):
    with pools.start(machines, 8) as cluster:
        assert cluster.ask(["communicators"]) == 2 * 8
        for strategy in ("data", f"data={2 * machines},tensor=4", f"pipeline={machines},data=8"):
            found = assert_trains_over_nccl(cluster, ["train", "gpt2_as_usual", strategy, 8 * machines, 4])
            assert strategy != "data" or found["counts"]["nccl: all-gather"] > 0
        assert_ends_cleanly(cluster)


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (pools.ASYNC_ERROR, r"NCCL has reported an error on cuda:\d of node1"),
        (pools.SILENT_LINK, r"node[01]/cuda:\d waits for"),
    ],
    ids=["error", "dead_link"],
)
def test_a_failure_in_a_step_is_named_in_time_and_the_restart_trains(fault, complaint, under_torchrun, request):
    if fault == pools.SILENT_LINK:
        request.getfixturevalue("long_test")
    with pools.start(2, 2, LATER_FAULT=fault, TUTTI_TIMEOUT=TIMEOUT, **under_torchrun) as cluster:
        assert_trains_over_nccl(cluster, SMALL_STEPS)
        cluster.signal(1, pools.BREAK)
        with pytest.raises(RuntimeError, match=rf"DeviceError: tutti: .*{complaint}"):
            cluster.ask(SMALL_STEPS, seconds=4 * TIMEOUT)
        assert cluster.statuses(TIMEOUT) == [1, 1], cluster.all_errors()
    with pools.start(2, 2, **under_torchrun) as cluster:
        assert_trains_over_nccl(cluster, SMALL_STEPS)
        assert_ends_cleanly(cluster)
        # Each GPU's two communicators take 256 MiB, of which plans had eleven twelfths.
        assert all(device["memory_bytes"] < (80 * 1024 - 256) * 11 / 12 * 2**20 + 1 for device in cluster.devices)


@pytest.mark.usefixtures("long_test")
@pytest.mark.parametrize("fault", [pools.STUCK_START, pools.SILENT_LINK, pools.ASYNC_ERROR])
def test_a_failure_at_the_start_falls_back_to_the_hosts(fault, under_torchrun):
    with pools.start(2, 2, {"DRYCUDA_NCCL_FAULT": str(fault)}, TUTTI_TIMEOUT=TIMEOUT, **under_torchrun) as cluster:
        found = cluster.ask(SMALL_STEPS)
        assert (found["working"], found["counts"]) == (4, {})
        assert re.search(r"a direct link between machines failed its check at node[01]/cuda", cluster.errors(0))
        assert_ends_cleanly(cluster)
    with pools.start(2, 2, **under_torchrun) as cluster:
        assert_trains_over_nccl(cluster, SMALL_STEPS)
