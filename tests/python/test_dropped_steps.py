"""Training goes on after a dropped step as if its batch had been skipped: counters, state and gradient scalers."""

import copy
import ctypes
import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import optim

import tutti
from failing import BAD_DATA, lookup, loss_of, state_of
from parity import assert_matches_cpu
from workloads import descend, mlp

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("kind", [optim.Adam, optim.NAdam, optim.Adafactor, optim.ASGD])
@pytest.mark.parametrize("bad_step", [0, 2])
def test_a_dropped_step_is_not_counted(kind, bad_step):
    def program(device):
        model = mlp(5, 8, 3).to(device)
        optimizer, states = kind(model.parameters(), 0.1), []
        for step in range(4):
            with pytest.raises(BAD_DATA) if step == bad_step else nullcontext():
                descend(loss_of(model, 9 if step == bad_step else 0), optimizer).item()
            states.append(state_of(model, optimizer))
        return states

    assert_matches_cpu(program)


def train_past_a_bad_label(model, iteration, bad_step):
    for step in range(4):
        with pytest.raises(BAD_DATA) if step == bad_step else nullcontext():
            iteration(loss_of(model, 9 if step == bad_step else 0))


@pytest.mark.parametrize("read_after", ["unscale_", "step", "update"])
@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_goes_on_after_a_dropped_step(fused, read_after):
    def program(device):
        model = mlp(5, 8, 3).float().to(device)
        model.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
        optimizer, scaler = optim.SGD(model.parameters(), 0.1, fused=fused), torch.amp.GradScaler(device)

        def iteration(loss):
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            if read_after == "unscale_":
                scaler.unscale_(optimizer)
                loss.item()
            scaler.step(optimizer)
            if read_after == "step":
                loss.item()
            scaler.update()
            loss.item()

        train_past_a_bad_label(model, iteration, 1)
        return model.state_dict(), scaler.get_scale()

    assert_matches_cpu(program, rtol=1e-4, atol=1e-6)


def test_a_grad_scaler_unscales_once_where_the_script_goes_on_with_its_iteration():
    def program(device):
        weight = torch.ones(3, 2, dtype=torch.float32).to(device).requires_grad_()
        optimizer, scaler = optim.SGD([weight], 0.1), torch.amp.GradScaler(device)
        scaler.scale(weight.square().sum()).backward()
        scaler.unscale_(optimizer)
        with pytest.raises(BAD_DATA):
            lookup(weight.detach(), 99).cpu()
        scaler.step(optimizer)
        return weight

    assert_matches_cpu(program)


@pytest.mark.parametrize("kind", [optim.Adam, lambda *args: optim.SGD(*args, momentum=0.9)])
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_dropped_step_keeps_the_state_that_was_just_loaded(kind, is_shared):
    def program(device):
        model = mlp(5, 8, 3).to(device)
        descend(loss_of(model), first := kind(model.parameters(), 0.1))
        torch.save(first.state_dict(), file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=device)
        optimizer = kind(model.parameters(), 0.1)
        optimizer.load_state_dict(copy.deepcopy(loaded) if is_shared else loaded)
        train_past_a_bad_label(model, lambda loss: descend(loss, optimizer).item(), 0)
        return state_of(model, optimizer)

    assert_matches_cpu(program)


class Wrapper(optim.Optimizer):
    """Has another optimizer do its steps, at a rate that falls with a counter in its own parameter group."""

    def __init__(self, inner):
        super().__init__(inner.param_groups[0]["params"], {"count": 0})
        self.inner = inner

    def step(self):
        self.param_groups[0]["count"] += 1
        self.inner.param_groups[0]["lr"] = 0.1 / self.param_groups[0]["count"]
        self.inner.step()


@pytest.mark.parametrize("kind", [optim.Adam, lambda *args: optim.SGD(*args, momentum=0.9)])
@pytest.mark.parametrize("bad_step", [0, 2])
def test_a_dropped_step_is_not_counted_in_an_inner_optimizer_or_a_parameter_group(kind, bad_step):
    def program(device):
        model = mlp(5, 8, 3).to(device)
        optimizer = Wrapper(kind(model.parameters(), 0.1))
        train_past_a_bad_label(model, lambda loss: descend(loss, optimizer).item(), bad_step)
        return state_of(model, optimizer.inner), optimizer.param_groups[0]["count"]

    assert_matches_cpu(program)


def test_a_dropped_step_leaves_the_rate_that_the_script_has_set_since():
    model = mlp(5, 8, 3).to("tutti")
    optimizer = optim.Adam(model.parameters(), 0.1)
    loss = descend(loss_of(model, 9), optimizer)
    optimizer.param_groups[0]["lr"] = 0.5
    with pytest.raises(tutti.Error):
        loss.item()
    assert optimizer.param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize("microseconds", [0, 200_000])
def test_the_dropped_step_of_a_thread_that_has_ended_is_not_counted(microseconds):
    """Python joins a thread before its C++ destructors have run. Here they are held up for so long."""
    libc = ctypes.CDLL(None)

    def step(model, optimizer, label):
        loss = descend(loss_of(model, label), optimizer)
        libc["__cxa_thread_atexit_impl"](libc.usleep, ctypes.c_void_p(microseconds), libc.usleep)
        return loss

    def program(device):
        model = mlp(5, 8, 3).to(device)
        optimizer = optim.Adam(model.parameters(), 0.1)
        for label in (0, 9, 0):
            with pytest.raises(BAD_DATA) if label else nullcontext():
                with ThreadPoolExecutor(1) as worker:
                    loss = worker.submit(step, model, optimizer, label).result()
                loss.item()
        return state_of(model, optimizer)

    assert_matches_cpu(program)


def test_state_that_a_dropped_step_was_to_replace_begins_afresh():
    class Rebinding(optim.Optimizer):
        def step(self):
            (table,) = self.param_groups[0]["params"]
            self.state[table]["sum"] = self.state[table].get("sum", 0) + table.grad

    table = torch.ones(3, 1).to("tutti").requires_grad_()
    optimizer = Rebinding([table], {})
    descend(lookup(table, 0).sum(), optimizer)
    with pytest.raises(tutti.Error):
        descend(lookup(table, 9).sum(), optimizer).item()
    with pytest.warns(tutti.Warning, match="begin afresh"):
        descend(lookup(table, 1).sum(), optimizer)
    assert optimizer.state[table]["sum"].tolist() == [[0], [1], [0]]
