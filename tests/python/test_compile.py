import pytest
import torch
from torch import nn

import tutti
from parity import assert_split, on_cpu


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def train(device, compile_):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.GELU(), nn.Linear(6, 3)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-4)
    forward, step = compile_(model), compile_(lambda: optimizer.step())
    for size in (9, 9, 7):
        optimizer.zero_grad()
        forward(torch.randn(size, 4).to(device)).square().mean().backward()
        step()
    return model.state_dict()


@pytest.mark.filterwarnings("error:Dynamo does not know")
@pytest.mark.parametrize("backend", ["inductor", "eager", "aot_eager"])
def test_a_compiled_model_and_optimizer_train_as_on_the_cpu(backend, float64):
    result = train("tutti", lambda function: torch.compile(function, backend=backend))
    torch.testing.assert_close(on_cpu(result), train("cpu", lambda function: function))


def test_a_compiled_model_is_still_split():
    model = nn.Linear(4, 3).to("tutti")
    torch.compile(model, fullgraph=True, mode="reduce-overhead")(torch.ones(9, 4).to("tutti")).square().sum().backward()
    tutti.synchronize()
    assert_split()


def test_only_graphs_without_tutti_reach_inductor(monkeypatch):
    compiled = []

    def compile_fx(module, *args, **kwargs):
        compiled.append(module)
        return module.forward

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    x = torch.arange(3.0)
    assert torch.compile(lambda x: (x.to("tutti") * 2).cpu())(x).tolist() == [0, 2, 4]
    assert not compiled
    assert torch.compile(lambda x: x * 3)(x).tolist() == [0, 3, 6]
    assert len(compiled) == 1
