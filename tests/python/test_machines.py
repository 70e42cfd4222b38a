"""Pools of several machines, each a process on this one. The checks themselves are in across.py."""

import json
import re
import subprocess
import sys

import pytest

from cluster import TUTTI, Cluster
from machines import ROOT, VARIABLES, check, namespaces, only_with_all, start, start_checks
from workloads import WORKLOADS

pytestmark = pytest.mark.own_pool

TWO, THREE = "1xcpu+1xcpu", "1xcpu+1xcpu+1xsim"
MORE = ["1xcpu+1xcpu+1xcpu", "2xcpu+2xcpu", "2xsim+2xsim"]


@pytest.fixture(scope="module", params=[TWO, THREE, *MORE])
def cluster(request):
    if request.param in MORE:
        only_with_all(request)
    with start_checks(request.param) as started:
        started.devices = request.param
        yield started
        assert started.statuses(20) == [0] * len(started.processes), started.all_errors()
        assert not any(map(started.errors, range(len(started.processes)))), started.all_errors()


@pytest.mark.one_in(3)
@pytest.mark.parametrize("strategy", ["data", "pipeline", "tensor", "auto"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_job_matches_the_cpu(cluster, name, strategy):
    check(cluster, "job_matches", name, strategy)


@pytest.mark.parametrize("name", WORKLOADS)
def test_at_full_size_auto_matches_the_cpu_and_gives_every_machine_work(cluster, name, request):
    only_with_all(request)
    if "sim" in cluster.devices or "2x" in cluster.devices:
        pytest.skip("it is for machines of one core")
    assert min(check(cluster, "full_size_job_matches", name, "auto")) > 0.1


@pytest.mark.parametrize("strategy", ["data", "pipeline"])
def test_a_bad_label_on_any_machine_drops_the_update_on_all(cluster, strategy):
    check(cluster, "a_bad_label_on_any_machine_drops_the_update_on_all", strategy)


@pytest.mark.parametrize(
    "name",
    [
        "the_same_plan_gives_the_same_bits",
        "views_random_numbers_and_dtypes_cross",
        "a_plan_is_made_once_and_what_is_dropped_is_freed",
        "a_plan_takes_new_sizes",
        "an_upload_goes_only_where_it_is_needed",
        "a_pinned_layer_runs_on_its_machine",
        "global_flags_reach_the_workers",
        "a_steady_run_takes_few_bytes_to_ask_for",
        "the_script_sees_no_ranks",
    ],
)
def test_the_machines_behave_as_one_pool(cluster, name):
    check(cluster, name)


def test_stats_explain_report_and_trace_cover_every_machine(cluster):
    expected = [
        f"node{rank}/{own[2:]}:{index}"
        for rank, own in enumerate(cluster.devices.split("+"))
        for index in range(int(own[0]))
    ]
    assert check(cluster, "the_observers_cover_every_machine") == expected


def test_live_tensors_move_to_a_new_pool(cluster):
    check(cluster, "live_tensors_move_to_a_new_pool", cluster.devices.partition("+")[0])


def test_an_idle_pool_survives_a_pause_longer_than_the_timeout(cluster, request):
    if cluster.devices != TWO:
        only_with_all(request)
    check(cluster, "a_pause_does_no_harm", 1, 3)


def test_a_model_too_large_for_one_machine_trains_on_two():
    with start_checks(TWO, TUTTI_MEMORY="11MiB") as cluster:
        state, peaks, caps = check(cluster, "a_model_larger_than_one_machine_trains")
    assert state > max(caps)
    assert all(state / 3 < peak <= cap for peak, cap in zip(peaks, caps, strict=True))


def test_between_namespaces_a_slow_link_gets_a_pipeline_and_not_all_the_gradients():
    with namespaces(2, rate="200mbit") as network, start_checks(TWO, network, TUTTI_ASSUME="") as cluster:
        strategy, crossed = check(cluster, "strategy_of", 16, 768, 256)
        check(cluster, "job_matches", "language_model", "data")
    assert strategy == "pipeline"
    assert crossed < 0.1


def test_configure_holds_on_each_machine_that_has_no_setting_of_its_own():
    variables = [VARIABLES, VARIABLES | {"TUTTI_DEVICES": ""}, VARIABLES | {"TUTTI_MEMORY": "48MiB"}]
    with Cluster([*TUTTI, "run", ROOT / "tests/python/across.py"], variables) as cluster:
        check(cluster, "a_refused_setting_leaves_the_pool_as_it_was")
        found = check(cluster, "devices_after_configuring", {"devices": "2xsim", "memory": "64MiB"})
    assert list(found) == ["node0/sim:0", "node0/sim:1", "node1/sim:0", "node1/sim:1", "node2/cpu:0"]
    assert list(found.values()) == pytest.approx([64] * 4 + [48], rel=0.05)


def test_a_setting_that_does_not_suit_a_worker_is_named_and_leaves_it_as_it_was(request):
    only_with_all(request)
    with start_checks("2xsim+1xsim") as cluster:
        found = check(cluster, "devices_after_configuring", {"memory": "32MiB,32MiB"})
        assert re.search(r"on node1 .*what was given to configure does not hold", cluster.errors(0))
    assert found["node0/sim:1"] <= 32 < found["node1/sim:0"]


def test_doctor_examines_the_whole_pool(request):
    only_with_all(request)
    with start(["doctor", "--json"], TWO) as cluster:
        assert cluster.statuses(120) == [0, 0], cluster.all_errors()
        findings = json.loads(cluster.processes[0].stdout.read())
        assert cluster.processes[1].stdout.read() == b""
    assert [device["name"] for device in findings["devices"]] == ["node0/cpu:0", "node1/cpu:0"]
    assert ("node1/cpu:0", "node0/cpu:0") in [(link["from"], link["to"]) for link in findings["links"]]
    assert [run["ok"] for run in findings["training"]] == [True] * 4


def test_the_interface_for_cpp_outlasts_the_timeouts_of_its_store_and_backend(request):
    """join_machines, serve and dismiss_machines are called as a C++ program calls them."""
    only_with_all(request)
    source = """if True:
        import datetime, sys, time, torch, torch.distributed as dist, tutti
        store, rank, size = next(dist.rendezvous("env://"))
        backend = dist.ProcessGroupGloo(store, rank, size)
        store.set_timeout(datetime.timedelta(seconds=1))
        backend._set_default_timeout(datetime.timedelta(seconds=1))
        tutti._C.join_machines(store, backend, "cuda", None)
        if rank > 0:
            sys.exit(tutti._C.serve())
        x = tutti.place(torch.ones(3), 1) + 1
        tutti.synchronize()
        time.sleep(2.5)
        print((x * 2).sum().item())
        tutti._C.dismiss_machines(7)
    """
    with Cluster([sys.executable, "-c", source], [{}, {}]) as cluster:
        assert cluster.statuses(120) == [0, 7], cluster.all_errors()
        assert cluster.line() == "12.0"


def test_a_cpp_program_trains_on_two_machines():
    program = ROOT / "build/examples/machines"
    if not program.exists():
        pytest.skip("it is built only where Gloo's headers are installed")
    expected = subprocess.check_output([program, "cpu"], text=True).splitlines()
    with Cluster([program], [{"TUTTI_STRATEGY": "data"}, {}]) as cluster:
        assert cluster.statuses(120) == [0, 0], cluster.all_errors()
        names, figures = zip(*(line.split() for line in cluster.processes[0].stdout.readlines()), strict=True)
    *losses, here, there = map(float, figures)
    assert losses == pytest.approx([float(line.split()[1]) for line in expected], rel=1e-3)
    assert names[-2:] == (b"node0/cpu:0", b"node1/cpu:0")
    assert there > here / 2


def test_the_benchmark_runs(request):
    only_with_all(request)
    command = [sys.executable, ROOT / "benchmarks/nodes.py", "--jobs", "shared_head", "--slow-jobs", "--rounds", "1"]
    with Cluster(command, [{}]) as run:
        assert run.statuses(180) == [0], run.all_errors()
        assert b"| shared_head " in run.processes[0].stdout.read()
