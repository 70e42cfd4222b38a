"""Modules that a CUDA script sends to its GPUs. test_redirect.py runs this file under `tutti run`."""

import copy
import gc
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tutti
from parity import assert_split, on_cpu

TUTTI = torch.device("tutti:0")


@pytest.fixture
def pins(monkeypatch):
    """A function that gives the devices which each module's parameters are pinned to, as `tutti.place` was told."""
    pinned = {}

    def place(target, index):
        assert index is None or 0 <= index < len(tutti.stats()["devices"])
        for tensor in target.parameters() if isinstance(target, nn.Module) else [target]:
            assert tensor.device == TUTTI
            pinned[id(tensor)] = index
        return target

    def pin_of(module):
        (index,) = {pinned.get(id(parameter)) for parameter in module.parameters()}
        return index

    gc.collect()  # the modules of earlier tests
    monkeypatch.setattr(tutti, "place", place, raising=False)
    return lambda *modules: [pin_of(module) for module in modules]


def layers(count):
    return [nn.Linear(2, 2) for _ in range(count)]


def test_one_index_gets_the_whole_pool(pins):
    a, b, c = layers(3)
    a.to("cuda:7"), b.cuda(7), c.to(a.weight.device)
    torch.ones(1).to("cuda:0"), nn.MSELoss().to("cuda:2")
    assert pins(a, b, c) == [None, None, None]
    assert a.weight.device == b.weight.device == c.weight.device == TUTTI


def test_a_second_index_pins_the_earlier_modules_too(pins):
    a, b, c, d, e = layers(5)
    a.cuda(), b.to(device=torch.device("cuda:0"), dtype=torch.float64)
    assert pins(a, b) == [None, None]
    c.to(1)
    assert pins(a, b, c) == [0, 0, 1]
    with torch.cuda.device(2):
        d.to("cuda")
    e.to_empty(device="cuda:1")
    assert pins(a, b, c, d, e) == [0, 0, 1, 2, 1]


def test_a_part_overrides_its_whole_and_the_reverse(pins):
    model = nn.Sequential(*layers(2)).cuda(1)
    model[0].cuda(2)
    assert pins(*model) == [2, 1]
    model.double()
    assert pins(*model) == [2, 1]
    model.cuda()
    assert pins(*model) == [None, None]


def test_gathering_modules_on_one_index_frees_them_all(pins):
    a, b = layers(2)
    a.cuda(0), b.cuda(1)
    b.cuda(0)
    assert pins(a, b) == [None, None]


def test_what_went_back_to_the_cpu_stays_there(pins):
    model, gone, other = nn.Sequential(*layers(2)).cuda(0), *layers(2)
    model[1].cpu()
    gone.cuda(0).cpu()
    other.cuda(1)
    assert pins(*model, gone, other) == [0, None, None, 1]


def test_indices_beyond_the_pool_wrap_around(pins):
    tutti.configure(devices="2xcpu")
    with pytest.warns(tutti.Warning, match="cuda:2, but the pool ends at index 1") as caught:
        sent = [layer.cuda(index) for index, layer in enumerate(layers(4))]
    assert [warning.filename for warning in caught] == [__file__]
    assert pins(*sent) == [0, 1, 0, 1]


def test_data_parallel_over_several_gpus_is_not_pinned(pins):
    a, b, c = layers(3)
    wrapped = nn.DataParallel(a.cuda(0), [0, 1]).cuda(0), nn.DataParallel(b, [2]), c.cuda(1)
    assert pins(*wrapped) == [None, 2, 1]


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared = nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8))
        self.heads = nn.ModuleDict({"a": nn.Linear(8, 2), "b": nn.Linear(8, 2)})

    def forward(self, x, *, head, extra):
        return self.heads[head](self.shared(x)) + extra["shift"][0]


def nested(model):
    model.shared = nn.DataParallel(model.shared)
    return nn.DataParallel(model).cuda()


@pytest.mark.parametrize(
    "wrap",
    [
        nested,
        nn.DataParallel,
        lambda model: nn.DataParallel(model.to("cuda:1"), device_ids=[1, "cuda:2", 5], output_device=2),
        lambda model: copy.deepcopy(nn.DataParallel(model, [0])),
    ],
)
def test_data_parallel_trains_on_host_batches_as_one_device_does(wrap, float64, pins):
    def train(wrap):
        torch.manual_seed(0)
        model = wrap(Branches())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for head in "aba":
            optimizer.zero_grad()
            model(torch.randn(12, 6), head=head, extra={"shift": [torch.randn(12, 2)]}).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    actual = train(wrap)
    assert_split()
    assert all(key.startswith("module.") for key in actual)
    assert_close({key.replace("module.", ""): value for key, value in on_cpu(actual).items()}, train(lambda m: m))


def test_data_parallel_keeps_its_attributes():
    layer = nn.Linear(2, 2)
    model = nn.DataParallel(layer)
    assert (model.module, model.device_ids, model.output_device, model.dim) == (layer, [0, 1, 2], 0, 0)
    assert model.module(torch.ones(1, 2).cuda()).device == TUTTI
    assert nn.DataParallel(layer, output_device=-1)(torch.ones(1, 2)).device.type == "cpu"
    assert model.cpu()(torch.ones(1, 2)).device.type == "cpu"
    with pytest.raises(ValueError, match="at least one device"):
        nn.DataParallel(layer, [])
    with pytest.raises(ValueError, match="Expected a cuda device"):
        nn.DataParallel(layer, ["cpu"])


def test_data_parallel_moves_structured_inputs():
    pair = namedtuple("Pair", "x name")(torch.ones(2), "name")
    moved = nn.DataParallel(nn.Identity())(pair)
    assert (type(moved), moved.x.device, moved.name) == (type(pair), TUTTI, "name")

    gru, packed = nn.GRU(2, 3), nn.utils.rnn.pack_sequence([torch.randn(3, 2), torch.randn(2, 2)])
    expected = gru(packed)[1]
    assert_close(nn.parallel.data_parallel(gru.cuda(), (packed,), [0, 1])[1].cpu(), expected)
