"""Helpers that hold tutti against stock PyTorch on the CPU."""

import math
import os
import re
import subprocess
import sys
import textwrap
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_map_only

import tutti


class Pool(NamedTuple):
    kind: str = "cpu"
    size: int = 3
    strategy: str = "data"


POOL = Pool()  # as pytest's options give it


def devices(count):
    """A pool of the kind under test. GPUs are listed again if there are too few."""
    if POOL.kind == "cuda":
        return ",".join(f"cuda:{index % torch.cuda.device_count()}" for index in range(count))
    return f"{count}x{POOL.kind}"


MESHES = ["data=2,tensor=2", "data=2,tensor=4", "pipeline=2,data=2,tensor=2", "data=2,sequence=2"]


def use_mesh(mesh, kind="sim"):
    tutti.configure(devices=f"{math.prod(map(int, re.findall('[0-9]+', mesh)))}x{kind}", strategy=mesh)
    tutti.reset_stats()


def on_cpu(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), tree)


def assert_matches_cpu(program, rtol=1e-6, atol=1e-8):
    """`program(device)` gives the same tensors, in any nesting of lists and dicts, on both devices."""
    results = {}
    for device in ("cpu", "tutti"):
        torch.manual_seed(0)
        results[device] = on_cpu(program(device))
    torch.testing.assert_close(results["tutti"], results["cpu"], rtol=rtol, atol=atol, equal_nan=True)


def shares():
    """Each device's share of the arithmetic since the stats were reset."""
    flops = [device["flops"] for device in tutti.stats()["devices"]]
    return [each / sum(flops) for each in flops]


def assert_work_matches_strategy():
    """The strategy is the one asked for, or `single` if that had nothing to split. The devices' work agrees."""
    stats = tutti.stats()
    allowed = {"data", "pipeline", "tensor"} if POOL.strategy == "auto" else {POOL.strategy}
    assert stats["strategy"] in allowed | {"single"}
    working = sum(share > 0 for share in shares())
    # `tensor` also shards the ops of a graph that has no weights, which is reported as `single`.
    if stats["strategy"] != "single" or (POOL.strategy == "tensor" and len(stats["devices"]) > 1):
        assert working > 1
    # The strategy is that of one graph, and the work is that of all.
    elif stats["graphs_run"] == 1 or POOL.strategy == "single":
        assert working == 1


def assert_shared(least):
    """With the batch split, every device did more than this share of the work. Layers may be too few to go round."""
    if POOL.strategy == "data":
        # The shares are stated for three devices. Of the tests' six or seven rows, a fourth gets only one.
        assert min(shares()) > (least if POOL.size <= 3 else least * 2 / 3)
    else:
        assert_work_matches_strategy()


def assert_strategy_used():
    stats = tutti.stats()
    if len(stats["devices"]) == 1:
        assert stats["strategy"] == "single"
    elif POOL.strategy == "auto":
        assert_work_matches_strategy()
    else:
        assert stats["strategy"] == POOL.strategy
        assert (max(shares()) < 1) == (POOL.strategy != "single")


def assert_split(least=0.1):
    """The strategy that was asked for was used, every op had a rule, and the work was shared."""
    assert tutti.stats()["unsplit_ops"] == {}
    assert_strategy_used()
    assert_shared(least - 1e-9)


def run_script(source, *args, **variables):
    """Runs Python source in a new process, with these environment variables added."""
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, args)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=120, check=False)
