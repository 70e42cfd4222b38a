import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves, tree_map

import tutti
from parity import assert_matches_cpu, assert_split

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore:LSTM with projections")]

KINDS = [nn.LSTM, nn.GRU, nn.RNN]


def loss_of(outputs):
    return sum(each.sin().sum() for each in tree_leaves(outputs))


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize(
    "kind, options",
    [(kind, {"num_layers": 2, "bidirectional": True}) for kind in KINDS]
    + [(kind, {"bias": False, "batch_first": True}) for kind in KINDS]
    + [(nn.LSTM, {"proj_size": 3, "num_layers": 2}), (nn.RNN, {"nonlinearity": "relu"})],
)
def test_a_layer_matches_the_cpu_and_splits_by_batch(kind, options):
    def program(device):
        model = kind(5, 4, **options).to(device)
        x = torch.randn((7, 3, 5) if model.batch_first else (3, 7, 5)).to(device).requires_grad_()
        outputs = model(x)
        loss_of(outputs).backward()
        tutti.synchronize()
        return outputs, x.grad, gradients(model)

    assert_matches_cpu(program)
    assert_split(least=0.2)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
@pytest.mark.parametrize("batch", [(7,), ()])
def test_a_cell_matches_the_cpu(kind, batch):
    def program(device):
        cell = kind(5, 4).to(device)
        state = None
        for x in torch.randn(3, *batch, 5).to(device):
            state = cell(x, state)
        loss_of(state).backward()
        with torch.inference_mode():
            return state, gradients(cell), cell(x, state)

    assert_matches_cpu(program)


@pytest.mark.parametrize("kind", KINDS)
def test_packed_sequences_match_the_cpu(kind):
    def program(device):
        model = kind(5, 4, bidirectional=True).to(device)
        x = torch.randn(4, 5, 5).to(device).requires_grad_()
        packed, state = model(pack_padded_sequence(x, [2, 4, 1, 4, 3], enforce_sorted=False))
        padded, lengths = pad_packed_sequence(packed)
        loss_of([padded, state]).backward()
        return padded, lengths, state, x.grad, gradients(model)

    assert_matches_cpu(program)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_state_is_carried_from_step_to_step_under_one_plan(kind):
    def program(device):
        model = kind(5, 4, num_layers=2).to(device)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        state, plans = None, []
        for _ in range(6):
            optimizer.zero_grad()
            output, state = model(torch.randn(3, 7, 5).to(device), state)
            state = tree_map(torch.Tensor.detach, state)
            loss_of(output).backward()
            optimizer.step()
            plans.append(tutti.stats()["plans_built"])
        assert plans[3] == plans[-1]
        return state, model.state_dict()

    assert_matches_cpu(program)
    assert_split()


@pytest.mark.parametrize("kind", KINDS)
def test_a_gradient_penalty_matches_the_cpu(kind):
    def program(device):
        model = kind(5, 4).to(device)
        x = torch.randn(3, 7, 5).to(device).requires_grad_()
        (slope,) = torch.autograd.grad(loss_of(model(x)), x, create_graph=True)
        slope.square().sum().backward()
        return slope, gradients(model)

    assert_matches_cpu(program)
