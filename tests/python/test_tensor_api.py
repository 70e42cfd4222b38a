"""Moving, copying, reading and printing tensors, and the calls that any accelerator answers."""

import copy
import gc
import io

import numpy as np
import pytest
import torch
from torch import nn

import tutti
from parity import assert_matches_cpu

MOVES = {
    "name": lambda x: x.to("tutti"),
    "index": lambda x: x.to("tutti:0"),
    "number": lambda x: x.to(0),
    "method": lambda x: x.tutti(),
    "like": lambda x: x.to(torch.empty(1, device="tutti")),
    "type_as": lambda x: x.double().type_as(torch.empty(1, device="tutti")),
    "type": lambda x: x.type(torch.empty(1, device="tutti").type()),
    "dtype": lambda x: x.to("tutti", torch.float64).type(torch.float32),
    "non_blocking": lambda x: x.pin_memory().to("tutti", non_blocking=True),
    "as_tensor": lambda x: torch.as_tensor(x.numpy(), device="tutti"),
    "tensor": lambda x: torch.tensor(x.tolist(), device="tutti"),
    "new_tensor": lambda x: torch.empty(1, device="tutti").new_tensor(x.tolist()),
    "lazy_clone": lambda x: torch._lazy_clone(x.to("tutti")),
    "new": lambda x: torch.empty(1, device="tutti").new(x.tolist()),
}


@pytest.mark.parametrize("move", MOVES)
def test_ways_to_move(move):
    source = torch.randn(4, 3)
    expected = source.clone()
    moved = MOVES[move](source)
    source.zero_()
    assert moved.device == torch.device("tutti:0")
    assert moved.to("tutti") is moved
    torch.testing.assert_close(moved.to("cpu", non_blocking=True), expected, rtol=0, atol=0)


@pytest.mark.parametrize("use", [lambda: torch.ones(1).to("tutti:1"), lambda: torch.accelerator.set_device_index(1)])
def test_there_is_no_second_device(use):
    with pytest.raises(RuntimeError, match="no tutti:1"):
        use()


def test_new_methods():
    def program(device):
        x = torch.ones(2, dtype=torch.int16, device=device)
        made = [x.new_zeros(2, 3), x.new_ones(2), x.new_full((2,), 7), x.new_empty(3).fill_(2), x.new(2).zero_()]
        assert {each.device.type for each in made} == {device}
        return made

    assert_matches_cpu(program)


def test_a_model_built_on_meta():
    def program(device):
        with torch.device("meta"):
            model = nn.Linear(3, 2)
        model.to_empty(device=device).load_state_dict(nn.Linear(3, 2).state_dict())
        result = model(torch.ones(4, 3, device=device))
        assert model.to("meta").weight.is_meta
        return result

    assert_matches_cpu(program)
    with pytest.raises(NotImplementedError, match="meta tensor"):
        torch.empty(1, device="meta").to("tutti")


def test_as_the_default_device():
    with torch.device("tutti"):
        assert nn.Linear(3, 2)(torch.arange(3.0)).is_tutti
    torch.set_default_device("tutti")
    try:
        assert torch.get_default_device() == torch.device("tutti:0")
        x = torch.tensor([1.0, 2.0]) * 2
        assert str(x) == "tensor([2., 4.], device='tutti:0')"
        file = io.BytesIO()
        torch.save(x, file, _use_new_zipfile_serialization=False)
        file.seek(0)
        assert torch.load(file, weights_only=False).tolist() == [2, 4]
    finally:
        torch.set_default_device(None)


def test_ties_gradients_and_an_optimizer_survive_moving(float64):
    def program(device):
        model = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6))
        model[1].weight = model[0].weight
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for place in ("cpu", device, "cpu", device):
            model.to(place)(torch.arange(6, device=place)).square().mean().backward()
            optimizer.step()
        assert model[1].weight is model[0].weight
        return model.state_dict()

    assert_matches_cpu(program)


def test_a_deep_copy_of_a_model_and_its_optimizer_is_independent(float64):
    def program(device):
        def step(model, optimizer):
            model(torch.randn(7, 3).to(device)).square().mean().backward()
            optimizer.step()

        model = nn.Linear(3, 2).to(device)
        original = model, torch.optim.Adam(model.parameters())
        step(*original)
        twin = copy.deepcopy(original)
        step(*twin)
        step(*twin)
        step(*original)
        return original[0].state_dict(), twin[0].state_dict()

    assert_matches_cpu(program)


def test_data():
    def program(device):
        weight = nn.Parameter(torch.ones(4, device=device))
        weight.data.mul_(2)[1] = 5
        first = weight.data
        weight.data = torch.arange(3.0, device=device)
        weight.square().sum().backward()
        return first, weight, weight.grad.data, weight._version

    assert_matches_cpu(program)


def test_reading_into_python():
    x = torch.arange(6, device="tutti").view(2, 3) * 2
    assert x.T.tolist() == [[0, 6], [2, 8], [4, 10]]
    assert (x[1, 1].item(), float(x[0, 1]), bool(x[0, 0]), "abc"[x[0, 1]]) == (8, 2.0, False, "c")
    assert f"{x.float().mean():.2f}" == "5.00"
    assert 8 in x
    array = x.numpy(force=True)
    array += 1
    np.testing.assert_array_equal(x.cpu().numpy(), array - 1)
    with pytest.raises(TypeError, match=r"Tensor\.cpu\(\)"):
        x.numpy()


PRINTED = {
    "scalar": lambda x: x.sum(),
    "matrix": lambda x: x.detach(),
    "parameter": nn.Parameter,
    "gradient": lambda x: torch.autograd.grad(x.square().sum(), x)[0],
    "big": lambda x: x.detach().repeat(100, 100),
    "complex": lambda x: torch.complex(x, -x).detach().conj(),
    "bool": lambda x: x > 0,
    "half": lambda x: x.detach().bfloat16(),
    "empty": lambda x: x.detach()[:0],
}


@pytest.mark.parametrize("kind", PRINTED)
def test_printing(kind):
    def words(device):
        text = str(PRINTED[kind](torch.linspace(-2, 3.5, 12).view(3, 4).to(device).requires_grad_()))
        assert ("tutti:0" in text) == (device == "tutti")
        return "".join(text.split()).replace(",device='tutti:0'", "")

    assert words("tutti") == words("cpu")


@pytest.mark.parametrize(
    "export", [torch.from_dlpack, np.from_dlpack, lambda x: torch.from_dlpack(torch.to_dlpack(x)).sum().item()]
)
def test_dlpack_is_refused(export):
    with pytest.raises(tutti.Error, match="DLPack"):
        export(torch.ones(3, device="tutti"))
    assert export(torch.ones(1)) == 1


def test_pinned_memory():
    pinned = torch.arange(8.0).pin_memory()
    assert pinned.is_pinned()
    assert pinned[5:].is_pinned()
    assert pinned.pin_memory() is pinned
    assert torch.empty(3, pin_memory=True).is_pinned()
    assert not pinned.clone().is_pinned()
    assert not pinned.to("tutti").is_pinned()


@pytest.mark.parametrize("api", [torch.accelerator, torch.tutti], ids=["accelerator", "tutti"])
def test_memory_counts(api):
    api.empty_cache()
    api.reset_peak_memory_stats()
    before = api.memory_allocated()
    x = torch.empty(1000, device="tutti")
    assert api.memory_allocated() == before + 4000
    del x
    assert (api.memory_allocated(), api.max_memory_allocated()) == (before, before + 4000)


WAITS = {
    "device": torch.accelerator.synchronize,
    "stream": lambda: torch.accelerator.current_stream().synchronize(),
    "event": lambda: torch.tutti.current_stream().record_event().synchronize(),
    "timer": lambda: torch.tutti.Event(enable_timing=True).record(),
}


@pytest.mark.parametrize("wait", WAITS)
def test_waiting_runs_what_is_pending(wait):
    pending = torch.ones(3, device="tutti") * 2
    assert tutti.stats()["graphs_run"] == 0
    WAITS[wait]()
    assert tutti.stats()["graphs_run"] == 1
    assert pending.tolist() == [2, 2, 2]


def test_streams_and_events():
    assert torch.accelerator.current_accelerator().type == "tutti"
    assert torch.accelerator.device_count() == 1
    start, end = torch.Event(enable_timing=True), torch.Event(enable_timing=True)
    side = torch.Stream()
    start.record()
    with side:
        x = torch.ones(3, device="tutti") * 2
    with torch.tutti.stream(torch.tutti.Stream()):
        x += 1
    x.record_stream(side)
    torch.accelerator.current_stream().wait_stream(side)
    end.record()
    assert start.elapsed_time(end) > 0
    assert x.tolist() == [3, 3, 3]


STORAGE_SLICES = {
    "read": lambda storage, _: torch.tensor(storage[2:9].tolist()),
    "to the host": lambda storage, _: torch.tensor(storage[-6:100].cpu().tolist()),
    "empty": lambda storage, _: torch.tensor(storage[5:2].nbytes()),
    "of a slice": lambda storage, _: storage[4:][3:6].fill_(7)[1],
    "fill": lambda storage, _: storage[4:8].fill_(0).nbytes(),
    "copy": lambda storage, _: storage[:4].copy_(storage[8:12]).nbytes(),
    "set": lambda storage, x: x.new_empty(0).set_(storage[4:12]).mul_(3),
    "set with a shape": lambda storage, x: x.new_empty(0).set_(storage[4:], 1, (2, 1), (1, 1)).neg_(),
}


@pytest.mark.parametrize("use", STORAGE_SLICES)
def test_a_slice_of_a_storage_shares_its_bytes(use):
    def program(device):
        x = torch.arange(1.0, 5).to(device) / 3
        return STORAGE_SLICES[use](x.untyped_storage(), x), x

    assert_matches_cpu(program)


def test_a_tensor_cannot_reach_past_a_slice_or_begin_within_an_element():
    x = torch.ones(4).to("tutti")
    with pytest.raises(RuntimeError, match="not resizable"):
        x.new_empty(0).set_(x.untyped_storage()[:8], 0, (3,))
    with pytest.raises(RuntimeError, match="middle of an element"):
        x.new_empty(0).set_(x.untyped_storage()[1:9])


def test_the_accelerators_free_memory_is_the_pools_less_its_tensors():
    gc.collect()
    free, total = torch.accelerator.get_memory_info()
    assert total == sum(device["memory_bytes"] for device in tutti.stats()["devices"])
    x = torch.empty(1000, device="tutti")
    assert torch.accelerator.get_memory_info(0) == (free - x.nbytes, total)
