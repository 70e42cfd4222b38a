import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import tutti
from parity import assert_matches_cpu, assert_shared, assert_split

pytestmark = pytest.mark.usefixtures("float64")

DECAY = {"weight_decay": 0.1, "maximize": True}
OPTIONS = {
    "ASGD": [DECAY | {"t0": 1}],
    "Adadelta": [DECAY],
    "Adafactor": [DECAY],
    "Adagrad": [{}, DECAY | {"lr_decay": 0.1, "initial_accumulator_value": 0.5}],
    "Adam": [{}, DECAY | {"amsgrad": True, "betas": (0.8, 0.5)}],
    "AdamW": [DECAY],
    "Adamax": [DECAY],
    "NAdam": [DECAY | {"decoupled_weight_decay": True}],
    "RAdam": [DECAY | {"betas": (0.9, 0.99)}],
    "RMSprop": [DECAY | {"centered": True, "momentum": 0.9}],
    "Rprop": [{}],
    "SGD": [{}, DECAY | {"momentum": 0.9, "dampening": 0.2}, {"momentum": 0.9, "nesterov": True}],
}
FUSED = ["Adagrad", "Adam", "AdamW", "SGD"]


def train(device, make, schedule=lambda optimizer: None, steps=6, warm_up=3, clip=None, bias=True):
    """The parameters and the optimizer's state. After `warm_up` steps, each must be one launch of a known plan."""
    model = nn.Sequential(nn.Linear(5, 8, bias), nn.Tanh(), nn.Linear(8, 3, bias)).to(device)
    optimizer = make(model.parameters())
    scheduler = schedule(optimizer)
    for step in range(steps):
        if step == warm_up:
            before = tutti.stats()
        x = torch.randn(7, 5).to(device)
        optimizer.zero_grad()
        model(x).square().mean().backward()
        if clip:
            clip(model.parameters())
        optimizer.step()
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            scheduler.step(step)
        elif scheduler:
            scheduler.step()
    if device == "tutti" and warm_up is not None:
        after = tutti.stats()
        assert after["plans_built"] == before["plans_built"]
        assert after["graphs_run"] - before["graphs_run"] == steps - warm_up
    return model.state_dict(), optimizer.state_dict()["state"]


def decaying(optimizer):
    return lr_scheduler.ExponentialLR(optimizer, 0.9)


@pytest.mark.parametrize(
    "name, options",
    [
        pytest.param(name, options | form, id=f"{name}-{i}-{label}")
        for name, cases in OPTIONS.items()
        for i, options in enumerate(cases)
        for label, form in [("plain", {"foreach": False}), ("foreach", {"foreach": True}), ("fused", {"fused": True})]
        if label != "fused" or name in FUSED
    ],
)
def test_an_optimizer_matches_the_cpu(name, options):
    # These two read values on the device in every step. RAdam changes its formula at the sixth.
    warm_up = {"ASGD": None, "Adafactor": None, "RAdam": 7}.get(name, 3)

    def make(parameters):
        return getattr(optim, name)(parameters, lr=0.01, **options)

    assert_matches_cpu(lambda device: train(device, make, decaying, steps=(warm_up or 3) + 3, warm_up=warm_up))
    assert tutti.stats()["unsplit_ops"] == {}
    assert_shared(0.1)


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("on_device", [False, True])
def test_a_fused_optimizer_takes_a_tensor_as_its_rate(name, on_device):
    def program(device):
        lr = torch.tensor(0.01, device=device if on_device else "cpu")
        return train(device, lambda parameters: getattr(optim, name)(parameters, lr, fused=True), decaying)

    assert_matches_cpu(program)
    assert tutti.stats()["unsplit_ops"] == {}


@pytest.mark.parametrize("name", ["ASGD", "Adadelta", "Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop"])
@pytest.mark.parametrize("foreach", [False, True])
def test_a_capturable_optimizer_matches_the_cpus_ordinary_one(name, foreach):
    def program(device):
        options = {"lr": 0.01, "foreach": foreach, "capturable": device != "cpu"}
        return train(device, lambda parameters: getattr(optim, name)(parameters, **options))[0]

    assert_matches_cpu(program)
    assert_split()


def test_fused_adam_rounds_half_precision_once_as_on_the_cpu():
    def program(device):
        parameter = torch.randn(300).bfloat16().to(device)
        optimizer = optim.AdamW([parameter], 0.05, fused=True)
        for _ in range(4):
            parameter.grad = torch.randn(300).bfloat16().to(device)
            optimizer.step()
        return parameter, optimizer.state_dict()["state"]

    assert_matches_cpu(program, rtol=2**-7, atol=1e-4)


def test_muon_matches_the_cpu():
    # It orthogonalises in bfloat16.
    assert_matches_cpu(lambda device: train(device, lambda p: optim.Muon(p, 0.02), decaying, bias=False)[0], atol=3e-3)
    assert_split()


@pytest.mark.parametrize("line_search", [None, "strong_wolfe"])
def test_lbfgs_matches_the_cpu(line_search):
    def program(device):
        model = nn.Linear(5, 3).to(device)
        x = torch.randn(7, 5).to(device)
        optimizer = optim.LBFGS(model.parameters(), 0.5, max_iter=3, line_search_fn=line_search)

        def closure():
            optimizer.zero_grad()
            loss = model(x).tanh().square().mean()
            loss.backward()
            return loss

        return [optimizer.step(closure) for _ in range(2)], model.state_dict()

    assert_matches_cpu(program)


SCHEDULES = {
    "ChainedScheduler": lambda o: lr_scheduler.ChainedScheduler([decaying(o), lr_scheduler.StepLR(o, 4)]),
    "ConstantLR": lambda o: lr_scheduler.ConstantLR(o, total_iters=4),
    "CosineAnnealingLR": lambda o: lr_scheduler.CosineAnnealingLR(o, 4),
    "CosineAnnealingWarmRestarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 4),
    "CyclicLR": lambda o: lr_scheduler.CyclicLR(o, 0.001, 0.01, 2),
    "LambdaLR": lambda o: lr_scheduler.LambdaLR(o, lambda step: step % 4),
    "LinearLR": lr_scheduler.LinearLR,
    "MultiStepLR": lambda o: lr_scheduler.MultiStepLR(o, [4]),
    "MultiplicativeLR": lambda o: lr_scheduler.MultiplicativeLR(o, lambda step: 0.8),
    "OneCycleLR": lambda o: lr_scheduler.OneCycleLR(o, 0.01, 10),
    "PolynomialLR": lambda o: lr_scheduler.PolynomialLR(o, 4),
    "ReduceLROnPlateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1),
    "SequentialLR": lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), decaying(o)], [4]),
    "StepLR": lambda o: lr_scheduler.StepLR(o, 2),
    "SWALR": lambda o: optim.swa_utils.SWALR(o, 0.001),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_matches_the_cpu_and_causes_no_planning(name):
    assert_matches_cpu(lambda device: train(device, lambda p: optim.AdamW(p, 0.01), SCHEDULES[name]))


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(
    "clip, options",
    [
        (nn.utils.clip_grad_norm_, {"max_norm": 0.05}),
        (nn.utils.clip_grad_norm_, {"max_norm": 0.05, "norm_type": "inf"}),
        (nn.utils.clip_grad_value_, {"clip_value": 0.01}),
    ],
    ids=["norm", "max_norm", "value"],
)
def test_clipping_stays_in_the_steps_graph(clip, options, foreach):
    def program(device):
        return train(device, lambda p: optim.SGD(p, 0.1), clip=lambda p: clip(p, **options, foreach=foreach))

    assert_matches_cpu(program)
    assert_split()
