import copy
import io

import pytest
import torch
from torch import nn

import tutti
from parity import assert_matches_cpu

pytestmark = pytest.mark.filterwarnings("ignore:(Sparse .* support is in beta|Sparse invariant|Validating sparse)")

OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.1),
    "momentum": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
    "foreach": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9, foreach=True),
    "sparse_adam": lambda parameters: torch.optim.SparseAdam(list(parameters), lr=0.1),
    "adagrad": lambda parameters: torch.optim.Adagrad(parameters, lr=0.1),
}
TABLES = {
    "embedding": lambda: nn.Embedding(20, 4, sparse=True),
    "padded": lambda: nn.Embedding(20, 4, sparse=True, padding_idx=3),
    "bag_sum": lambda: nn.EmbeddingBag(20, 4, mode="sum", sparse=True),
    "bag_mean": lambda: nn.EmbeddingBag(20, 4, mode="mean", sparse=True),
}


def uncoalesced(device):
    indices = torch.tensor([[0, 2, 0, 1], [1, 3, 1, 0]], device=device)
    return torch.sparse_coo_tensor(indices, torch.tensor([1.0, -2.0, 3.0, 4.0], device=device), (3, 4))


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_training_with_accumulated_sparse_gradients(table, optimizer, float64):
    def program(device):
        model = TABLES[table]().to(device)
        stepper = OPTIMIZERS[optimizer](model.parameters())
        for step in range(3):
            stepper.zero_grad(set_to_none=step != 1)
            for _ in range(2):
                model(torch.randint(20, (7, 3)).to(device)).sin().sum().backward()
            assert model.weight.grad.is_sparse
            assert model.weight.grad.device.type == device
            stepper.step()
        return model.weight, model.weight.grad

    assert_matches_cpu(program)


def test_a_sparse_sgd_step_stays_one_graph():
    model = nn.Embedding(20, 4, sparse=True).to("tutti")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        tutti.reset_stats()
        optimizer.zero_grad()
        model(torch.randint(20, (7, 3)).to("tutti")).sin().sum().backward()
        optimizer.step()
    assert tutti.stats()["graphs_run"] == 1


OPS = {
    "coalesce": lambda s, d: (s.coalesce().indices(), s.coalesce().values(), s.coalesce().is_coalesced()),
    "to_dense": lambda s, d: s.to_dense(),
    "to_sparse": lambda s, d: (d.relu().to_sparse(), d.to_sparse(1)),
    "arithmetic": lambda s, d: (s + s, s * 2, s * s, -s / 4, s.abs(), s**2, d + s, s * d),
    "in_place": lambda s, d: (s.add_(s.clone()).mul_(3), d.sub_(s), s.clone().zero_()),
    "out": lambda s, d: torch.add(s, s, out=torch.zeros(1, layout=torch.sparse_coo, device=s.device)),
    "products": lambda s, d: (torch.sparse.mm(s, d.T), s @ d[0], torch.sparse.mm(s, s.t()), d.T @ s),
    "reductions": lambda s, d: (s.sum(), torch.sparse.sum(s, 0), s.norm(), torch.sparse.softmax(s, 1)),
    "shapes": lambda s, d: (s.t(), s.permute(1, 0), s.unsqueeze(0), torch.cat([s, s]), s[0]),
    "mask": lambda s, d: d.sparse_mask(s.coalesce()),
    "conversions": lambda s, d: (s.double(), copy.deepcopy(s), torch.zeros_like(s), s.cpu().to(d.device)),
    "compressed": lambda s, d: (s.to_sparse_csr(), d.to_sparse_csc().to_dense(), d.to_sparse_bsr((1, 2))),
    "compressed_ops": lambda s, d: (s.to_sparse_csr() @ d.T, s.to_sparse_csr().mul_(2), s.to_sparse_csr().values()),
    "compressed_moves": lambda s, d: s.cpu().to_sparse_csr().to(d.device).clone().sin(),
}


@pytest.mark.parametrize("op", OPS)
def test_ops(op):
    def program(device):
        results = OPS[op](uncoalesced(device), torch.randn(3, 4).to(device))
        for result in results if isinstance(results, tuple) else [results]:
            assert isinstance(result, bool) or result.device.type == device
        return results

    assert_matches_cpu(program, atol=1e-6)


def test_values_are_shared_with_the_tensor():
    def program(device):
        sparse = uncoalesced(device).coalesce()
        values = sparse.values()
        values[0] = 7
        sparse.neg_()
        return sparse, values

    assert_matches_cpu(program)


def test_gradients_of_a_sparse_product():
    def program(device):
        sparse = uncoalesced(device).coalesce().requires_grad_()
        dense = torch.randn(4, 2).to(device).requires_grad_()
        torch.sparse.mm(sparse, dense).square().sum().backward()
        return sparse.grad, dense.grad

    assert_matches_cpu(program, atol=1e-6)


def test_a_module_moves_with_its_sparse_gradient_and_buffer():
    model = nn.Embedding(5, 2, sparse=True)
    model.register_buffer("adjacency", uncoalesced("cpu"))
    model(torch.tensor([1, 1, 3])).sum().backward()
    expected = model.weight.grad.to_dense()
    model.to("tutti")
    assert model.weight.grad.is_tutti
    assert model.adjacency.is_tutti
    torch.testing.assert_close(model.cpu().weight.grad.to_dense(), expected)


def test_printing():
    def words(tensor):
        return str(tensor).replace("device='tutti:0',", "").split()

    assert words(uncoalesced("tutti")) == words(uncoalesced("cpu"))


@pytest.mark.parametrize("location", ["cpu", "tutti"])
def test_saving(location):
    file = io.BytesIO()
    torch.save([uncoalesced("tutti"), uncoalesced("tutti").to_sparse_csr()], file)
    file.seek(0)
    for loaded in torch.load(file, map_location=location):
        assert loaded.device.type == location
        torch.testing.assert_close(loaded.to_dense().cpu(), uncoalesced("cpu").to_dense())


def test_mixing_devices_raises():
    with pytest.raises(RuntimeError, match="same device"):
        torch.sparse.mm(uncoalesced("tutti"), torch.ones(4, 2))


@pytest.mark.filterwarnings("ignore:.*(quantize|mkldnn|MKLDNN)")
@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: torch.quantize_per_tensor(torch.ones(3, device="tutti"), 0.1, 0, torch.qint8), "quantize_per_tensor"),
        (lambda: torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8).to("tutti"), "quantized tensors"),
        (lambda: torch.ones(3, device="tutti").to_mkldnn(), "to_mkldnn"),
    ],
)
def test_other_kinds_of_tensor_are_refused_by_name(make, name):
    with pytest.raises(tutti.Error, match=f"{name}.* CPU"):
        make()
