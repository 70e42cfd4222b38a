import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tutti
from parity import assert_matches_cpu, assert_split


@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16], ids=str)
def test_each_kind_of_op_gets_its_dtype(low):
    wide = torch.rand(4, 4).to("tutti")
    narrow = wide.to(low)
    lstm = nn.LSTM(4, 4).to("tutti")
    with torch.autocast("tutti", dtype=low):
        expected = {
            low: [
                wide @ narrow,
                F.linear(wide, wide, wide[0]),
                F.conv1d(wide[None], wide[..., None]),
                torch.einsum("ij,jk", wide, wide),
                torch.linalg.multi_dot([wide, narrow, wide]),
                F.scaled_dot_product_attention(wide[None, None], wide[None, None], narrow[None, None]),
                lstm(wide)[0],
                narrow.relu(),
                narrow.sum(dtype=low),
                torch.dot(narrow[0], narrow[0]),
            ],
            torch.float32: [
                narrow.exp(),
                narrow**2,
                narrow.sum(),
                narrow.softmax(1),
                narrow.norm(),
                F.layer_norm(narrow, [4]),
                F.mse_loss(narrow, wide),
                F.binary_cross_entropy(narrow, wide),
                F.cross_entropy(narrow, wide.argmax(1)),
                torch.dot(narrow[0], wide[0]),
                torch.linalg.inv(narrow),
                torch.fft.rfft(narrow).real,
                wide.cpu() @ wide.cpu(),
            ],
            torch.float64: [wide.double() @ wide.double(), wide.double().sum()],
            torch.int64: [wide.long().sum()],
        }
        with torch.autocast("tutti", enabled=False):
            expected[torch.float32].append(wide @ wide)
    for dtype, results in expected.items():
        assert [result.cpu().dtype for result in results] == [dtype] * len(results)


@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16], ids=str)
def test_mixed_precision_training_follows_the_cpu(low):
    def program(device):
        model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(16, 3))
        optimizer = torch.optim.SGD(model.to(device).parameters(), 0.3)
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast(device, dtype=low):
                logits = model(torch.randn(11, 2, 4, 4).to(device))
                loss = F.cross_entropy(logits, torch.randint(3, (11,)).to(device))
            loss.backward()
            optimizer.step()
        return logits, loss, model.state_dict()

    assert_matches_cpu(program, rtol=4 * torch.finfo(low).eps, atol=4 * torch.finfo(low).eps)
    assert_split()


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda parameters: torch.optim.Adam(parameters, 0.01),
        lambda parameters: torch.optim.AdamW(parameters, 0.01, amsgrad=True, fused=True),
        lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9, fused=True),
        lambda parameters: torch.optim.Adagrad(parameters, 0.01, lr_decay=0.1, fused=True),
    ],
    ids=["adam", "fused_adamw", "fused_sgd", "fused_adagrad"],
)
def test_grad_scaler_skips_a_step_that_overflows(make, unscale):
    def program(device):
        model = nn.Linear(5, 4).to(device)
        optimizer = make(model.parameters())
        scaler = torch.amp.GradScaler(device, growth_interval=2)
        history = []
        for poison in (1, float("inf"), 1, 1, float("nan"), 1):
            optimizer.zero_grad()
            x = torch.randn(7, 5)
            x[-1, -1] = poison
            scaler.scale(model(x.to(device)).sum()).backward()
            if unscale:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            history.append((model.weight.detach().to("cpu", copy=True), model.bias.grad.clone(), scaler.get_scale()))
        assert torch.equal(history[1][0], history[0][0]) and torch.equal(history[4][0], history[3][0])
        assert [scale / 2**15 for *_, scale in history] == [2, 1, 1, 2, 1, 1]
        return history, optimizer.state_dict()["state"]

    assert_matches_cpu(program, rtol=1e-5, atol=1e-5)
    assert tutti.stats()["unsplit_ops"] == {}


def test_the_scale_does_not_grow_to_infinity():
    scale = torch.tensor(3e38).to("tutti")
    streak = torch.zeros((), dtype=torch.int32, device="tutti")
    torch._amp_update_scale_(scale, streak, torch.zeros((), device="tutti"), 2, 0.5, 1)
    assert (scale.item(), streak.item()) == (pytest.approx(3e38), 0)


def test_large_finite_gradients_are_not_an_overflow():
    def program(device):
        grads = [torch.full((9,), 3e38, device=device), torch.full((9,), 6e4, dtype=torch.half, device=device)]
        found = torch.zeros(1, device=device)
        torch._amp_foreach_non_finite_check_and_unscale_(grads, found, torch.full((1,), 2.0**-26, device=device))
        return grads, found

    assert_matches_cpu(program)
