"""`configure`, the environment variables and `stats`."""

import pytest
import torch

import tutti
from parity import assert_matches_cpu, run_script
from workloads import WORKLOADS

pytestmark = pytest.mark.own_pool


def names():
    return [device["name"] for device in tutti.stats()["devices"]]


def test_case_and_spaces_do_not_matter():
    tutti.configure(devices=" CPU , 3 x Cpu", strategy=" Data ")
    assert names() == ["cpu:0", "cpu:1", "cpu:2", "cpu:3"]


@pytest.mark.parametrize("setting", [{"devices": "0xcpu"}, {"strategy": "fast"}, {"timeout": -1}, {"timeout": "soon"}])
def test_a_bad_value_names_its_setting_and_changes_nothing(setting):
    with pytest.raises(tutti.Error, match=next(iter(setting))):
        tutti.configure(**{"devices": "2xcpu"} | setting)
    assert len(names()) == 3


@pytest.mark.parametrize("name", ["language_model", "twin_models"])
def test_live_tensors_move_to_a_new_pool_in_the_middle_of_training(name, float64):
    def program(device):
        job = WORKLOADS[name](device, small=True)
        losses = []
        for index, (count, strategy) in enumerate([(4, "data"), (2, "data"), (2, "single"), (1, "auto"), (3, "data")]):
            tutti.configure(devices=f"{count}xcpu", strategy=strategy)
            losses.append(job.step(*job.batch(index)))
        return losses, job.models.state_dict()

    assert_matches_cpu(program)


def test_stats_count_what_ran():
    x = torch.ones(30, 20).to("tutti")
    product = x @ torch.ones(20, 10).to("tutti")
    tutti.synchronize()
    stats = tutti.stats()
    assert (stats["graphs_run"], stats["unsplit_ops"]) == (1, {})
    assert [device["flops"] for device in stats["devices"]] == [2 * 10 * 20 * 10] * 3
    assert [device["bytes_sent"] for device in stats["devices"]] == [0, 0, 0]
    assert all(device["busy_seconds"] > 0 and device["peak_bytes"] >= 4 * 10 * 10 for device in stats["devices"])

    product.cumsum(0).cumsum(1).sum().item()
    assert all(device["bytes_sent"] >= 4 * 10 * 6 for device in tutti.stats()["devices"])

    for _ in range(3):
        torch.linalg.matrix_exp(product[:10]).cpu()
    assert tutti.stats()["unsplit_ops"] == {"aten::linalg_matrix_exp": 3}
    tutti.reset_stats()
    assert (tutti.stats()["graphs_run"], tutti.stats()["unsplit_ops"]) == (0, {})


def test_the_environment_is_read_at_first_use_and_import_starts_no_worker():
    result = run_script(
        """
        import glob, os, torch, tutti

        def workers():
            names = [open(path).read().strip() for path in glob.glob("/proc/self/task/*/comm")]
            return sorted(name for name in names if "tutti" in name)

        torch.manual_seed(0)
        print(workers())
        try:
            torch.ones(1).to("tutti")
        except tutti.Error as error:
            print(error)
        os.environ["TUTTI_DEVICES"] = "2xcpu"
        torch.ones(4).to("tutti").sum().item()
        # The caller ran that step itself. This one needs both workers.
        sum(tutti.place(torch.ones(2**20), index).cumsum(0)[-1] for index in (0, 1)).item()
        print(workers())
        """,
        TUTTI_DEVICES="two",
        TUTTI_DEBUG="2",
    )
    before, error, after = result.stdout.splitlines()
    assert (before, after) == ("[]", "['tutti cpu:0', 'tutti cpu:1']")
    assert "TUTTI_DEVICES" in error
    assert "launching 1 nodes, because a value is read" in result.stderr
    assert "new plan for 1 nodes, because no graph so far had this structure" in result.stderr
