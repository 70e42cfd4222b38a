"""`tutti run --data`: each machine loads the samples that its own devices need."""

import os
import re

import pytest
import torch

import tutti
from cluster import TUTTI, Cluster
from machines import ROOT, VARIABLES, namespaces, only_with_all
from pictures import SIDE, Pictures

pytestmark = pytest.mark.own_pool

SCRIPT = ROOT / "tests/python/pictures.py"
PATH = {"PYTHONPATH": os.pathsep.join([str(SCRIPT.parent), VARIABLES["PYTHONPATH"]])}


def start(*machines, network=None):
    """Each machine's variables. DATA is what its command line names."""
    command = ["sh", "-c", 'exec "$@" ${DATA:+--data $DATA --data-workers 2} ' + str(SCRIPT), "sh", *TUTTI, "run"]
    each = [
        VARIABLES | PATH | {"DATA": "pictures:datasets", "MACHINE": str(rank)} | own
        for rank, own in enumerate(machines)
    ]
    return Cluster(command, each, network)


def assert_names_flawed_samples(found):
    assert "sample 5 of Flawed raised ZeroDivisionError" in found[0]
    assert re.search(r"sample 11 of Flawed .* shape", found[1])
    assert found[2] == pytest.approx([4 / (index - 5) for index in range(4)])


@pytest.fixture(scope="module")
def on_one_machine():
    with start({}) as cluster:
        found = {"losses": cluster.ask(["train", "single"])["losses"], "batches": cluster.ask(["batches"])}
        found |= {name: cluster.ask([name]) for name in ("errors", "unordered", "warnings_after_a_change")}
        assert cluster.statuses(20) == [0], cluster.all_errors()
    return found


def test_it_shuffles_as_pytorch_does_and_names_a_flawed_sample(on_one_machine):
    ours, pytorchs = on_one_machine["batches"]["labels"]
    assert ours == pytorchs
    assert_names_flawed_samples(on_one_machine["errors"])


def test_fields_are_matched_by_name(on_one_machine):
    assert on_one_machine["unordered"][1] == [["up", [4, 5, 6, 7]], ["down", [-4, -5, -6, -7]]]


def test_a_change_to_a_dataset_is_said_to_have_no_effect(on_one_machine):
    (warning,) = on_one_machine["warnings_after_a_change"]
    assert "setting Pictures.count has no effect" in warning


@pytest.mark.parametrize("devices", [["1xcpu", "1xcpu"], ["2xsim", "2xsim", "2xsim"]], ids="+".join)
def test_each_machine_loads_its_own_and_the_numbers_are_those_of_one(on_one_machine, devices, tmp_path, request):
    if len(devices) > 2:
        only_with_all(request)
    with start(*({"TUTTI_DEVICES": own, "LOADED": str(tmp_path)} for own in devices)) as cluster:
        assert cluster.ask(["train", "data"])["losses"] == pytest.approx(on_one_machine["losses"], rel=1e-9)
        loaded = [len(log.read_text().split()) for log in tmp_path.iterdir()]
        for strategy in ("pipeline", "tensor"):
            assert cluster.ask(["train", strategy])["losses"] == pytest.approx(on_one_machine["losses"], rel=1e-9)
        assert cluster.ask(["batches"]) == on_one_machine["batches"]
        assert_names_flawed_samples(cluster.ask(["errors"]))
        assert not any(cluster.statuses(20)), cluster.all_errors()
    # Two epochs of 52, and a few samples for the digest.
    assert all(0.8 * 104 / len(devices) < count < 104 / len(devices) + 12 for count in loaded)


def test_no_sample_crosses_the_network(on_one_machine, request):
    only_with_all(request)
    with namespaces(2) as network, start({}, {}, network=network) as cluster:
        found = cluster.ask(["train", "data"])
    assert found["losses"] == pytest.approx(on_one_machine["losses"], rel=1e-9)
    # That is all of ten steps' gradients, weights and commands. Half of the samples would be 52.
    assert found["sent"] < 4 * 3 * SIDE * SIDE * torch.float64.itemsize


@pytest.mark.parametrize(
    ("theirs", "complaint"),
    [
        ({"PICTURES": "61"}, "the dataset pictures:datasets with 85 samples"),
        ({"BRIGHTER": "1"}, "the dataset pictures:datasets with 84 samples"),
        ({"DATA": ""}, "no dataset"),
        ({"DATA": "paintings:datasets"}, "no dataset, since .* No module named 'paintings'"),
    ],
    ids=["longer", "other_values", "none", "missing"],
)
def test_a_missing_or_different_dataset_is_named_at_the_start(theirs, complaint, request):
    if "BRIGHTER" not in theirs:
        only_with_all(request)
    with start({}, theirs) as cluster:
        cluster.processes[0].stdin.write(b'["train", "data"]\n')
        assert cluster.statuses(60) == [1, 1]
        assert re.search(rf"node1 \(.+\) has {complaint}.*, but node0 has the dataset", cluster.errors(0))


def test_a_loader_without_a_named_dataset_says_what_to_do():
    with pytest.raises(tutti.Error, match="tutti run --data"):
        tutti.DataLoader(Pictures(4))
    with pytest.raises(tutti.Error, match="takes no collate_fn"):
        tutti.DataLoader(Pictures(4), collate_fn=list)
