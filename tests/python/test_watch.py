"""`tutti.watch` names what is not learning, and is silent otherwise."""

import copy
import gc
import pickle
import subprocess
import sys
import warnings
import weakref
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import tutti
from workloads import WORKLOADS, descend

pytestmark = pytest.mark.own_pool

STEPS = 50
FIRST, SECOND, LAST = (f"{layer}.weight, {layer}.bias" for layer in ("first", "second", "last"))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def net(between=torch.tanh):
    layers = {"first": nn.Linear(6, 8), "act": nn.ReLU(), "second": nn.Linear(8, 8), "between": Apply(between)}
    return nn.Sequential(OrderedDict(**layers, last=nn.Linear(8, 2)))


def loss_of(model, scale=1.0):
    device = next(model.parameters()).device
    x = torch.randn(12, 6) * scale
    return F.mse_loss(model(x.to(device)), x[:, :2].to(device))


def watched(model, device="tutti"):
    tutti.watch(model.to(device))
    return model


def train(model, optimizer=None, steps=STEPS, loss=lambda model, step: loss_of(model)):
    optimizer = optimizer or optim.SGD(model.parameters(), lr=0.05)
    for step in range(1, steps + 1):
        descend(loss(model, step), optimizer)


@pytest.fixture(params=["cpu", "tutti"])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def said():
    """Returns the warnings since it was last called. A test fails if it leaves any, so silence needs no assertion."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")

        def take():
            assert all(one.category is tutti.Warning for one in caught), [str(one.message) for one in caught]
            messages = [str(one.message) for one in caught]
            caught.clear()
            return messages

        yield take
        assert take() == []


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_healthy_job_gets_no_warning(name):
    job = WORKLOADS[name]("tutti", small=True)
    tutti.watch(job.models)
    for step in range(STEPS):
        job.step(*job.batch(step))


def test_numbers_and_random_stream_are_untouched_and_few_plans_are_added(device):
    def run(watch):
        torch.manual_seed(0)
        model = net(nn.Dropout(0.3)).to(device)
        if watch:
            tutti.watch(model)
        tutti.synchronize()
        tutti.reset_stats()
        train(model, optim.Adam(model.parameters()), steps=70)
        stats = tutti.stats()
        return [p.detach().cpu() for p in model.parameters()] + [torch.rand(3, device=device).cpu()], stats

    (plain, without), (actual, within) = run(False), run(True)
    torch.testing.assert_close(actual, plain, rtol=0, atol=0)
    assert within["graphs_run"] == without["graphs_run"]
    assert within["plans_built"] <= 5
    assert within["unsplit_ops"] == {}


def test_a_detach_cuts_off_what_is_before_it(device, said):
    train(watched(net(torch.detach), device), steps=STEPS)
    (message,) = said()
    assert "4 of 6 parameters" in message
    assert f"No gradient reaches {FIRST}, {SECOND}. " in message


def test_a_model_that_is_cut_off_entirely(said):
    model, head = watched(net(), "cpu"), nn.Linear(2, 2)
    adam = optim.Adam([*model.parameters(), *head.parameters()])
    train(model, adam, loss=lambda model, step: head(model(torch.ones(1, 6)).detach()).sum())
    (message,) = said()
    assert f"No gradient reaches {FIRST}, {SECOND}, {LAST}. " in message


@pytest.mark.parametrize("dies_in", [1, 20])
def test_a_dead_relu_is_found(device, dies_in, said):
    def loss(model, step):
        if step == dies_in:
            nn.init.constant_(model.first.bias, -100)
        return loss_of(model)

    train(watched(net(), device), loss=loss)
    (message,) = said()
    assert f"all zero for {FIRST}, second.weight. It vanishes at Relu after layer 'first'. " in message


def test_an_optimizer_with_half_of_the_model(device, said):
    model = watched(net(), device)
    train(model, optim.Adam(model[:3].parameters()))
    (message,) = said()
    assert f"No optimizer updates {LAST}. " in message


def test_an_optimizer_built_from_a_copy(said):
    model = watched(net())
    train(model, optim.Adam(copy.deepcopy(model).parameters()))
    (message,) = said()
    assert f"No optimizer updates {FIRST}, {SECOND}, {LAST}. " in message


def test_a_layer_that_was_replaced_after_the_optimizer_was_built(said):
    model = watched(net(), "cpu")
    adam = optim.Adam(model.parameters())
    model.last = nn.Linear(8, 2)
    train(model, adam)
    (message,) = said()
    assert f"2 of 6 parameters are not learning.\n- No optimizer updates {LAST}. " in message


def test_a_hand_written_update_that_misses_a_layer(device, said):
    model = watched(net(), device)
    for _ in range(STEPS):
        model.zero_grad()
        loss_of(model).backward()
        for p in model[:3].parameters():
            p.data -= 0.05 * p.grad
    (message,) = said()
    assert f"No optimizer updates {LAST}. " in message


def test_several_causes_make_one_warning_however_often_it_is_watched(said):
    model = net(torch.round)
    model.spare = nn.Parameter(torch.ones(3))
    tutti.watch(model)
    tutti.watch(model)
    train(model.to("tutti"), optim.Adam(model[:3].parameters()), steps=2 * STEPS)
    (message,) = said()
    assert "No gradient reaches spare. " in message
    assert f"all zero for {FIRST}, {SECOND}. It vanishes at Round after layer 'second'. " in message
    assert f"No optimizer updates {LAST}. " in message


def test_a_users_own_hooks_and_the_watch_both_work(said):
    model, calls = net(torch.detach), []
    model.last.weight.register_hook(lambda grad: calls.append(1))
    tutti.watch(model)
    model.last.bias.register_hook(lambda grad: calls.append(1))
    train(model)
    assert len(calls) == 2 * STEPS
    assert "4 of 6 parameters" in said()[0]


NAN = float("nan")
FAULTS = {
    "data": "in the data given to layer 'first'.",
    "forward": "in the forward pass, in the output of layer 'between'.",
    "backward": "in the backward pass, between layer 'second' and layer 'last'.",
    "loss": "in the loss or its gradient, after layer 'last'.",
}


def train_with_nan(device, fault, at, steps):
    active = None
    faults = {"forward": lambda x: (x - 100).log(), "backward": lambda x: x + (x * 0).sqrt()}
    model = watched(net(lambda x: faults.get(active, torch.tanh)(x)), device)
    adam = optim.Adam(model.parameters())
    for step in range(1, steps + 1):
        active = fault if step == at else None
        loss = loss_of(model, NAN if active == "data" else 1) * (NAN if active == "loss" else 1)
        adam.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
    return model


@pytest.mark.parametrize("at", [1, 13])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_nan_is_traced_to_where_it_began(device, fault, at, said):
    _model = train_with_nan(device, fault, at, at + 9)
    (message,) = said()
    assert f"It began in step {at}, {FAULTS[fault]}" in message


@pytest.mark.parametrize(
    ("fault", "where"), [("backward", FAULTS["backward"]), ("data", "in the data, the forward pass or the loss")]
)
def test_a_nan_long_after_the_verdict(fault, where, said):
    _model = train_with_nan("tutti", fault, 90, 99)
    (message,) = said()
    assert f"It began in step 90, {where}" in message


def test_a_nan_that_the_loss_hides_from_the_biases(said):
    def loss(model, step):
        return model(torch.full((3, 6), NAN if step == 8 else 1.0)).abs().sum()

    train(watched(nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 2)), "cpu"), loss=loss)
    (message,) = said()
    assert "It began in step 8, in the data given to layer '0'." in message


def test_a_nan_that_is_masked_is_healthy():
    model = watched(nn.Sequential(nn.Linear(6, 2), Apply(lambda x: x + NAN)), "cpu")
    train(model, loss=lambda model, step: model[0](torch.ones(6)).sum() + model(torch.ones(6)).nan_to_num().sum())


def train_scaled(model, scale=1.0):
    adam, scaler = optim.Adam(model.parameters()), torch.amp.GradScaler("tutti", init_scale=2.0**32)
    for _ in range(STEPS):
        adam.zero_grad()
        with torch.autocast("tutti", torch.float16):
            loss = loss_of(model, scale)
        scaler.scale(loss).backward()
        scaler.step(adam)
        scaler.update()
    return scaler.get_scale()


def test_steps_that_loss_scaling_skips_are_healthy():
    assert train_scaled(watched(net())) <= 2.0**22


def test_loss_scaling_that_skips_every_step(said):
    train_scaled(watched(net()), NAN)
    (message,) = said()
    assert f"It began in step 1, {FAULTS['data']}" in message
    assert "No optimizer" not in message


def test_frozen_parameters_are_healthy():
    model = net()
    model.first.requires_grad_(False)
    watched(model).second.requires_grad_(False)
    train(model, optim.Adam(model.last.parameters()))


def test_zero_initialisation_warm_up_and_long_accumulation_are_healthy():
    model = watched(net(), "cpu")
    nn.init.zeros_(model.last.weight)
    adam = optim.Adam(model.parameters())
    schedule = optim.lr_scheduler.LambdaLR(adam, lambda step: step / 100)
    for step in range(STEPS):
        for _ in range(64 if step < 2 else 2):
            loss_of(model).backward()
        adam.step()
        adam.zero_grad(set_to_none=False)
        schedule.step()


def test_gradients_that_are_zero_by_turns_are_healthy():
    scales = iter([0, 0, 0, 1] * STEPS)
    train(watched(net(lambda x: x * next(scales))))


@pytest.mark.parametrize("sparse", [False, True])
def test_embeddings_and_a_bias_before_batch_norm_are_healthy(device, sparse):
    model = watched(nn.Sequential(nn.Embedding(5000, 4, sparse=sparse), nn.Linear(4, 1), nn.BatchNorm1d(1)), device)
    train(model, loss=lambda model, step: model(torch.randint(5000, (4,)).to(device)).exp().mean())


def test_evaluation_is_not_counted(said):
    model = watched(net(torch.detach))
    for step in range(2 * STEPS):
        with torch.set_grad_enabled(step % 2 == 0):
            loss_of(model).item()
    assert said() == []
    train(model)
    assert len(said()) == 1


def test_the_model_is_left_as_it_was_and_is_not_kept_alive():
    model = nn.Sequential(nn.Linear(6, 2))
    before = len(pickle.dumps(model))
    tutti.watch(model)
    assert len(pickle.dumps(model)) == before
    train(model, steps=3)
    references = [weakref.ref(model), weakref.ref(model[0].weight)]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert not nn.modules.module._global_forward_hooks


@pytest.mark.parametrize(("steps", "expected"), [(5, 0), (12, 1)])
def test_a_short_run_is_judged_when_the_model_is_dropped(steps, expected, said):
    model = watched(net(torch.detach))
    train(model, steps=steps)
    assert said() == []
    del model
    assert len(said()) == expected


def test_a_short_run_is_judged_at_exit():
    script = """
import torch, tutti
model = torch.nn.Linear(2, 2).to("tutti")
tutti.watch(model)
model(torch.full((3, 2), torch.nan, device="tutti")).sum().backward()
torch.optim.SGD(model.parameters()).step()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120, check=True)
    assert "It began in step 1, in the data given to the model." in result.stderr


def test_a_failed_step_raises_once_and_the_watch_goes_on(said):
    model = watched(net(torch.detach))
    adam, errors = optim.Adam(model.parameters()), 0
    for step in range(STEPS + 5):
        labels = torch.full((4,), 7 if step == 0 else 1).to("tutti")
        try:
            descend(F.cross_entropy(model(torch.ones(4, 6, device="tutti")), labels), adam)
            tutti.synchronize()
        except tutti.Error:
            errors += 1
    assert errors == 1
    assert "No gradient reaches" in said()[0]


@pytest.mark.parametrize("by_hand", [False, True])
def test_the_warning_can_be_made_an_error(by_hand):
    model = watched(net(torch.detach))
    warnings.simplefilter("error", tutti.Warning)
    with pytest.raises(tutti.Warning, match="No gradient reaches"):
        for _ in range(STEPS if by_hand else 0):
            model.zero_grad()
            loss_of(model).backward()
        train(model, steps=0 if by_hand else STEPS)


@pytest.mark.parametrize(("model", "message"), [(torch.ones(1), "not Tensor"), (nn.ReLU(), "no parameters")])
def test_bad_input_is_refused(model, message):
    with pytest.raises(tutti.Error, match=message):
        tutti.watch(model)
