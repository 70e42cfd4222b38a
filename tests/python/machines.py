"""Helpers that start pools of several machines on this one."""

import os
from pathlib import Path

import pytest

from cluster import TUTTI, Cluster, Namespaces, NoNamespaces

ROOT = Path(__file__).parents[2]
VARIABLES = {
    "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH")])),
    "OMP_WAIT_POLICY": "passive",
    "TUTTI_TIMEOUT": "120",
}


def start(arguments, devices, network=None, program=TUTTI, **variables):
    """`devices` has each machine's TUTTI_DEVICES, with + between them."""
    each = [VARIABLES | variables | {"TUTTI_DEVICES": own} for own in devices.split("+")]
    return Cluster([*program, *arguments], each, network)


def start_checks(devices, network=None, program=TUTTI, **variables):
    return start(["run", Path(__file__).with_name("across.py")], devices, network, program, **variables)


def check(cluster, name, *args):
    """Calls that function of across.py on rank 0."""
    answer = cluster.ask([name, *args])
    assert "error" not in answer, answer["error"]
    return answer["result"]


def namespaces(count, rate=None):
    try:
        return Namespaces(count, rate)
    except NoNamespaces as error:
        pytest.skip(f"network namespaces cannot be made here: {error}")


def only_with_all(request):
    if not request.config.getoption("all_machines"):
        pytest.skip("make test-nodes runs this")
