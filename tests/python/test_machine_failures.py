"""A machine that goes ends the whole pool, in time and by name, and the job goes on from its checkpoint."""

import contextlib
import os
import random
import re
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from cluster import TUTTI, Cluster, free_port
from machines import ROOT, VARIABLES, namespaces, only_with_all, start

pytestmark = pytest.mark.own_pool

EXAMPLE = ROOT / "examples/resume.py"
TIMEOUT = 8
EVERY, ROWS = 10, 64


def example(checkpoint, steps):
    return ["run", EXAMPLE, "--checkpoint", checkpoint, "--steps", steps, "--every", EVERY, "--rows", ROWS]


def assert_ends_as_an_unbroken_run_on_the_cpu(checkpoint, steps):
    unbroken = checkpoint.with_name("unbroken.pt")
    runpy.run_path(str(EXAMPLE))["train"]("cpu", unbroken, steps, steps, ROWS)
    ours, right = (torch.load(path, map_location="cpu") for path in (checkpoint, unbroken))
    assert ours["step"] == steps
    torch.testing.assert_close(ours["model"], right["model"], rtol=0, atol=1e-5)


FAILURES = {
    "a worker is killed": (-1, lambda cluster, network: cluster.signal(-1, signal.SIGKILL)),
    "a worker is stopped": (-1, lambda cluster, network: cluster.signal(-1, signal.SIGSTOP)),
    "a link is cut": (-1, lambda cluster, network: network.cut(len(cluster.processes) - 1)),
    "rank 0 is killed": (0, lambda cluster, network: cluster.signal(0, signal.SIGKILL)),
    "rank 0 is stopped": (0, lambda cluster, network: cluster.signal(0, signal.SIGSTOP)),
}


@pytest.mark.parametrize("trial", range(4))
@pytest.mark.parametrize("failure", FAILURES)
def test_every_process_that_is_left_ends_in_time_and_names_the_cause(failure, trial, tmp_path, request):
    if trial > 0 or "stopped" in failure:
        only_with_all(request)
    count = 2 + trial % 2
    victim, strike = FAILURES[failure]
    victim %= count
    is_cut = failure == "a link is cut"
    settings = {"TUTTI_TIMEOUT": str(TIMEOUT), "TUTTI_STRATEGY": ["data", "pipeline"][trial // 2]}
    with (
        namespaces(count) if is_cut else contextlib.nullcontext() as network,
        start(example(tmp_path / "state.pt", 10**6), "+".join(["1xcpu"] * count), network, **settings) as cluster,
    ):
        cluster.line()
        time.sleep(delay := random.Random().uniform(0, 0.5))
        strike(cluster, network)
        left = [rank for rank in range(count) if is_cut or rank != victim]
        context = f"struck after {delay} s"
        assert cluster.statuses(TIMEOUT, left) == [1] * len(left), context + cluster.all_errors()
        for rank in left:
            culprit = 0 if rank == victim else victim
            last = cluster.errors(rank).strip().splitlines()[-1]
            assert re.search(rf"tutti: .*node{culprit} \(.+\)", last), context + cluster.all_errors()
            assert rank > 0 or "DeviceError: tutti:" in last
        if failure == "a worker is stopped":
            cluster.signal(victim, signal.SIGCONT)
            assert cluster.statuses(TIMEOUT, [victim]) == [1]

    steps = torch.load(tmp_path / "state.pt", map_location="cpu")["step"] + 2 * EVERY
    if count == 2:
        runpy.run_path(str(EXAMPLE))["train"]("tutti", tmp_path / "state.pt", steps, EVERY, ROWS)
    else:
        with start(example(tmp_path / "state.pt", steps), "1xcpu+1xcpu", **settings) as cluster:
            assert cluster.statuses(120) == [0, 0], cluster.all_errors()
    assert_ends_as_an_unbroken_run_on_the_cpu(tmp_path / "state.pt", steps)


def torchrun(*arguments):
    return [sys.executable, "-m", "torch.distributed.run", *map(str, arguments)]


def test_under_torchrun_the_script_runs_once_and_its_status_is_every_machines(tmp_path):
    (tmp_path / "script.py").write_text(
        "import torch, tutti\n"
        "print((torch.ones(8).cuda() * 2).sum().item(), [d['name'] for d in tutti.stats()['devices']], flush=True)\n"
        "raise SystemExit(3)\n"
    )
    # The shell gives torchrun the rank and the port that the cluster has chosen.
    launch = '"$@" --node-rank $RANK --master-port $MASTER_PORT -m tutti run ' + str(tmp_path / "script.py")
    with Cluster(["sh", "-c", f"exec {launch}", "sh", *torchrun("--nnodes", 2)], [VARIABLES] * 2) as cluster:
        assert cluster.statuses(120) == [1, 1], cluster.all_errors()
        printed = [process.stdout.read() for process in cluster.processes]
        assert printed == [b"16.0 ['node0/cpu:0', 'node1/cpu:0']\n", b""]
        assert "tutti: the program on node0 ended with status 3." in cluster.errors(1)
        assert re.search(r"exitcode *: 3", cluster.errors(1))


def children_of(pid):
    return [int(child) for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()]


@pytest.mark.parametrize("lost", ["a process", "a machine"])
def test_torchrun_restarts_the_example_from_its_checkpoint(lost, tmp_path, request):
    only_with_all(request)
    steps, size = 600, 3 if lost == "a machine" else 2
    command = torchrun(
        *("--nnodes", "2:3" if lost == "a machine" else "2", "--max-restarts", 3, "--local-addr", "127.0.0.1"),
        *("--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--rdzv-id", "test"),
    )
    variables = VARIABLES | {"TUTTI_DEVICES": "1xcpu", "TUTTI_STRATEGY": "data", "GLOO_SOCKET_IFNAME": "lo"}
    log = tmp_path / "log"
    with contextlib.ExitStack() as stack:
        output = stack.enter_context(log.open("ab"))
        agents = []
        for index in range(size):
            options = f"is_host={int(index == 0)},last_call_timeout=8,keep_alive_interval=2"
            agent = subprocess.Popen(
                [*command, "--rdzv-conf", options, *TUTTI[1:], *map(str, example(tmp_path / "state.pt", steps))],
                env=os.environ | variables | {"TUTTI_TIMEOUT": "20"},
                stdout=output,
                stderr=output,
            )
            agents.append(stack.enter_context(agent))
            stack.callback(agent.terminate)
        deadline = time.monotonic() + 120
        while "loss" not in log.read_text():
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        time.sleep(random.Random().uniform(0, 0.5))
        (worker,) = children_of(agents[-1].pid)
        if lost == "a machine":
            agents.pop().kill()
        os.kill(worker, signal.SIGKILL)
        assert [agent.wait(180) for agent in agents] == [0, 0], log.read_text()
    assert "resuming after step" in log.read_text()
    assert_ends_as_an_unbroken_run_on_the_cpu(tmp_path / "state.pt", steps)


def test_differing_versions_are_refused_on_every_machine():
    source = """if True:
        import os, sys, torch, tutti._cli
        if os.environ["RANK"] == "1":
            torch.__version__ = "2.0.1"
        sys.exit(tutti._cli.main(["run", "-m", "this"]))
    """
    with Cluster([sys.executable, "-c", source], [VARIABLES] * 2) as cluster:
        assert cluster.statuses(120) == [1, 1]
        assert cluster.processes[0].stdout.read() == b""
        for rank in (0, 1):
            assert re.match(r"tutti: node1 has tutti \S+ with PyTorch 2.0.1, but node0 has", cluster.errors(rank))


def test_the_engine_itself_refuses_another_version(request):
    """As for a C++ program. Rank 1 only greets."""
    only_with_all(request)
    source = """if True:
        import torch.distributed as dist, tutti
        store, rank, size = next(dist.rendezvous("env://"))
        backend = dist.ProcessGroupGloo(store, rank, size)
        if rank == 0:
            tutti._C.join_machines(store, backend, "cuda", None)
        store.set("tutti/hello/1", "tutti 0.0.0\\nelsewhere")
    """
    with Cluster([sys.executable, "-c", source], [VARIABLES] * 2) as cluster:
        assert cluster.statuses(120) == [1, 0]
        assert "DeviceError: tutti: node1 (elsewhere) has tutti 0.0.0, but node0 has" in cluster.errors(0)


def test_a_bad_setting_on_a_worker_is_told_on_rank_0(tmp_path, request):
    only_with_all(request)
    for devices, complaint in [("1xcpu+cuda:99", "cuda"), ("1xcpu+nonsense", "TUTTI_DEVICES")]:
        with start(example(tmp_path / "state.pt", 10), devices) as cluster:
            assert cluster.statuses(60) == [1, 1]
            assert re.search(rf"node1 \(.+\) cannot go on: .*{complaint}", cluster.errors(0)), cluster.all_errors()
