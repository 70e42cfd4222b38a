"""Accelerators of several machines that copy without their hosts, through imitated_nccl.py."""

import contextlib
import random
import re
import sys

import pytest

import interleavings
from machines import ROOT, check, only_with_all, start_checks
from workloads import WORKLOADS

pytestmark = pytest.mark.own_pool

STRATEGIES = ["data", "pipeline", "tensor", "data=2,tensor=2"]


@contextlib.contextmanager
def imitated(devices, folder, **variables):
    program = [sys.executable, ROOT / "tests/python/imitated_nccl.py"]
    with start_checks(devices, program=program, STREAM_LOGS=str(folder), **variables) as cluster:
        cluster.logs = [folder / str(rank) for rank in range(len(cluster.processes))]
        check(cluster, "the_script_sees_no_ranks")
        yield cluster
        assert not any(cluster.statuses(20)), cluster.all_errors()


def logs_of(cluster, *call):
    starts = [log.stat().st_size for log in cluster.logs]
    check(cluster, *call)
    return [log.read_text()[start:] for log, start in zip(cluster.logs, starts, strict=True)]


def kinds_in(logs):
    return set(re.findall(r":(send|all-gather|all-to-all):", "".join(logs)))


def steady_step(cluster, strategy):
    for _ in range(3):
        logs = logs_of(cluster, "one_step", "language_model", strategy)
    return interleavings.threads_of(logs)


@pytest.fixture(scope="module")
def two_by_two(tmp_path_factory):
    with imitated("2xsim+2xsim", tmp_path_factory.mktemp("logs")) as cluster:
        yield cluster


@pytest.mark.one_in(4)
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_job_matches_the_cpu(two_by_two, name, strategy):
    assert kinds_in(logs_of(two_by_two, "job_matches", name, strategy))


def test_gradients_and_weights_cross_in_collectives(two_by_two):
    assert kinds_in(logs_of(two_by_two, "buckets_of_uneven_shards_match")) >= {"all-to-all"}
    assert kinds_in(logs_of(two_by_two, "job_matches", "language_model", "data")) >= {"all-gather", "all-to-all"}


@pytest.mark.parametrize(
    "call",
    [
        ["a_bad_label_on_any_machine_drops_the_update_on_all", "data"],
        ["the_same_plan_gives_the_same_bits"],
        ["views_random_numbers_and_dtypes_cross"],
        ["the_observers_cover_every_machine"],
    ],
    ids=lambda call: call[0],
)
def test_the_machines_behave_as_one_pool(two_by_two, call):
    check(two_by_two, *call)


def count_deadlocks(cluster, strategies, trials):
    rng, steps = random.Random(0), [steady_step(cluster, strategy) for strategy in strategies]
    assert all(any(step.kind == "exchange" for thread in threads for step in thread) for threads in steps)
    return sum(interleavings.deadlocks(steps[trial % len(steps)], rng) for trial in range(trials))


def test_no_interleaving_of_the_workers_deadlocks(two_by_two):
    assert count_deadlocks(two_by_two, STRATEGIES, 1000) == 0


def test_no_interleaving_deadlocks_on_three_machines_of_eight(tmp_path, request):
    only_with_all(request)
    with imitated("8xsim+8xsim+8xsim", tmp_path) as cluster:
        assert count_deadlocks(cluster, ["data", "pipeline=3,data=8", "data=6,tensor=4"], 1000) == 0


def test_a_copy_that_is_queued_on_its_source_does_deadlock(tmp_path):
    with imitated("2xsim+2xsim", tmp_path, PUSHED_COPIES="1") as cluster:
        assert count_deadlocks(cluster, ["data"], 100) > 0


@pytest.mark.parametrize(
    ("devices", "variables"),
    [
        ("1xsim+2xsim", {"ONLY_SENDS": "1"}),
        ("1xsim+2xsim", {}),
        ("2xsim+2xsim", {"ONLY_SENDS": "1"}),
        ("2xsim+2xsim+2xsim", {"TUTTI_LINKS": "auto", "TUTTI_KERNELS": "stock"}),
        ("1xsim+1xsim+1xsim", {}),
        ("2xsim+1xsim+1xcpu", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_other_pools_and_backends_match_the_cpu(devices, variables, tmp_path, request):
    only_with_all(request)
    with imitated(devices, tmp_path, **variables) as cluster:
        for strategy in STRATEGIES[:3]:
            for name in WORKLOADS:
                check(cluster, "job_matches", name, strategy)
        assert kinds_in(logs_of(cluster, "buckets_of_uneven_shards_match"))
        check(cluster, "a_bad_label_on_any_machine_drops_the_update_on_all", "data")


def test_a_direct_link_that_delivers_zeros_is_reported_and_avoided(tmp_path):
    with imitated("2xsim+2xsim", tmp_path, DELIVERS_ZEROS="1") as cluster:
        assert not kinds_in(logs_of(cluster, "buckets_of_uneven_shards_match"))
        check(cluster, "job_matches", "language_model", "data=2,tensor=2")
        check(cluster, "a_bad_label_on_any_machine_drops_the_update_on_all", "data")
        assert re.search(r"failed its check at node0/sim:\d: it delivers wrong data", cluster.errors(0))
