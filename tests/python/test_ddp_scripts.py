"""A script that was written for one process on each GPU runs as rank 0 of 1."""

import json
import textwrap

import pytest

pytestmark = pytest.mark.own_pool

TUTTI_RUN = ["-m", "tutti", "run"]

TRAINING = """
import json, os, sys
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

def train(wrap, device, rank=0, world_size=1):
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(24, 6), torch.randn(24, 2))
    model = wrap(nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    sampler = DistributedSampler(data, world_size, rank)
    losses = []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for x, y in DataLoader(data, 8, sampler=sampler):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(x.to(device)), y.to(device))
            loss.backward()
            optimizer.step()
            mean = loss.detach().clone()
            if dist.is_initialized():
                dist.all_reduce(mean)
                mean /= dist.get_world_size()
            losses.append(mean.item())
    if rank == 0:
        print(json.dumps(losses), flush=True)
    return model

def ddp(model, rank=0):
    return DDP(nn.SyncBatchNorm.convert_sync_batchnorm(model).to(rank), device_ids=[rank])
"""


def losses_of(python, main):
    """Each line of losses that the script prints after stock PyTorch's in one process, which they must equal."""
    source = f'{TRAINING}{textwrap.dedent(main)}\nif __name__ == "__main__":\n    train(lambda m: m, "cpu"), main()\n'
    status, output, errors = python(*TUTTI_RUN, "train.py", train=source)
    assert status == 0, errors
    expected, *others = map(json.loads, output.splitlines())
    assert len(expected) == 6
    for actual in others:
        assert actual == pytest.approx(expected, rel=1e-9)
    return others, errors


def test_ddp_and_fsdp_give_the_losses_of_one_process_after_one_notice(python):
    main = """
        from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, MixedPrecisionPolicy, fully_shard
        from torch.distributed.fsdp import StateDictType

        def main():
            assert "RANK" not in os.environ and os.getenv("LOCAL_RANK") is None
            rank = int(os.environ["LOCAL_RANK"])
            torch.cuda.set_device(rank)
            dist.init_process_group("nccl")
            model = train(ddp, rank, dist.get_rank(), int(os.environ["WORLD_SIZE"]))
            assert "module.0.weight" in model.state_dict()
            with model.no_sync(), model.join():
                assert model(torch.ones(2, 6)).is_cuda

            model = train(lambda model: FSDP(model, device_id=rank), rank)
            with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT), model.no_sync():
                assert "0.weight" in model.state_dict() and model.clip_grad_norm_(1) > 0

            mesh = dist.device_mesh.init_device_mesh("cuda", (dist.get_world_size(),))
            train(lambda model: fully_shard(model, mesh=mesh), rank).set_requires_gradient_sync(False)
            mixed = fully_shard(nn.Linear(2, 2).float(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
            assert (mixed(torch.ones(2)).dtype, mixed.weight.dtype) == (torch.bfloat16, torch.float32)
            dist.destroy_process_group()
    """
    losses, errors = losses_of(python, main)
    assert len(losses) == 3
    assert errors.count("The global batch is now what one process loads") == 1
    assert "world size of" not in errors


@pytest.mark.one_in(2)
@pytest.mark.parametrize("size", ["world_size", "count"])
def test_of_spawned_ranks_one_trains_on_all_the_data(python, size):
    main = f"""
        def work(rank, {size}):
            try:
                dist.init_process_group("nccl", "tcp://localhost:1", rank=rank, world_size={size})
                train(lambda model: ddp(model, rank), rank, rank, {size})
            finally:
                dist.destroy_process_group()

        def main():
            mp.spawn(work, (2,), nprocs=2)
    """
    losses, errors = losses_of(python, main)
    assert len(losses) == 1
    assert ("has a world size of 2 in a variable of its own" in errors) == (size == "count")


def test_each_collective_gives_what_gloo_gives_one_rank(python):
    source = """
        import sys
        import torch
        import torch.distributed as dist

        device, backend = sys.argv[1:]
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        group = dist.new_group([0], backend="gloo")
        x = torch.arange(4.0, device=device)
        for call in (
            lambda out: dist.all_reduce(out, dist.ReduceOp.MAX, async_op=True).wait(),
            lambda out: dist.broadcast(out, 0, group),
            lambda out: dist.reduce(out, 0),
            lambda out: dist.all_gather([out], x),
            lambda out: dist.all_gather_into_tensor(out, x),
            lambda out: dist.gather(x, [out]),
            lambda out: dist.scatter(out, [x]),
            lambda out: dist.reduce_scatter_tensor(out, x),
            lambda out: dist.all_to_all_single(out, x),
            lambda out: dist.barrier(),
        ):
            out = torch.full((4,), 7.0, device=device)
            call(out)
            print("got", out.tolist())
        objects = [None]
        dist.all_gather_object(objects, {"a": 1})
        dist.broadcast_object_list(objects)
        print("got", objects)
        try:
            dist.all_gather([x, x], x)
        except RuntimeError as error:
            print("got an error")
            print(error, file=sys.stderr)
        dist.destroy_process_group()
    """
    stock, ours = python("t.py", "cpu", "gloo", t=source), python(*TUTTI_RUN, "t.py", "cuda", "nccl")
    assert (stock[0], ours[0]) == (0, 0), stock[2] + ours[2]
    assert ours[1].splitlines() == [line for line in stock[1].splitlines() if line.startswith("got")]
    assert "sized for more ranks" in ours[2]


def test_workers_that_are_no_ranks_all_run_and_a_second_rank_is_refused(python):
    source = """
        import torch

        def work(rank, world_size):
            print(f"{list(torch.utils.data.DistributedSampler(range(4), world_size, rank, shuffle=False))}\\n", end="")

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, (2,), nprocs=2)
            torch.distributed.init_process_group("nccl", rank=1, world_size=2)
    """
    status, output, errors = python(*TUTTI_RUN, "train.py", train=source)
    assert sorted(output.splitlines()) == ["[0, 2]", "[1, 3]"]
    assert status == 1
    assert "one process drives all the devices" in errors
