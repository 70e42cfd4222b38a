"""An optimizer's step is whole, whatever comes in the middle of it: an exception, a signal, a thread or a refusal."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch import nn, optim

import injection
import tutti
from failing import counters, loss_of, state_of
from parity import run_script
from workloads import descend, mlp

pytestmark = pytest.mark.usefixtures("float64")


def test_a_step_gets_its_arguments_with_their_attributes():
    class ByModel(optim.Optimizer):
        def step(self, model):
            return model

    class ByClosure(optim.Optimizer):
        def step(self, closure):
            return closure.weight

    model = nn.Linear(2, 2).to("tutti")
    assert ByModel(model.parameters(), {}).step(model) is model
    assert ByClosure(model.parameters(), {}).step(model) is model.weight


class Halting(optim.Optimizer):
    """Counts its steps, and calls `between` after each parameter."""

    def __init__(self, parameters, between):
        super().__init__(parameters, {})
        self.between = between

    @torch.no_grad()
    def step(self, closure=None):
        if closure is not None:
            torch.enable_grad()(closure)()
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["step"] = self.state[parameter].get("step", 0) + 1
            parameter.add_(1)
            self.between()


def steps_in(optimizer):
    parameters = optimizer.param_groups[0]["params"]
    return {*(p[0].item() for p in parameters), *(optimizer.state.get(p, {}).get("step", 0) for p in parameters)}


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_a_step_that_raises_halfway_is_dropped_whole(error):
    errors = iter([None] * 4 + [error] + [None] * 3)

    def between():
        if raised := next(errors):
            raise raised

    optimizer = Halting(counters(), between)
    optimizer.step()
    with pytest.raises(error):
        optimizer.step()
    later = optimizer.param_groups[0]["params"][0] * 10
    assert steps_in(optimizer) == {1}
    assert later[0].item() == 10
    optimizer.step()
    assert steps_in(optimizer) == {2}


@pytest.mark.own_pool
def test_an_optimizer_class_that_was_used_before_the_import_has_whole_steps_too():
    result = run_script(
        """
        import torch
        torch.optim.Adam([torch.ones(1)])
        import tutti
        table = torch.nn.Embedding(3, 2).to("tutti")
        adam = torch.optim.Adam(table.parameters())
        for index in (0, 9, 1):
            try:
                table(torch.tensor([index]).to("tutti")).sum().backward()
                adam.step()
                tutti.synchronize()
            except tutti.Error:
                adam.zero_grad()
        print(adam.state[table.weight]["step"].item())
        """
    )
    assert result.stdout == "2.0\n", result.stderr


def test_what_a_closure_does_is_no_part_of_the_step():
    total = torch.zeros(()).to("tutti")
    with pytest.raises(ZeroDivisionError):
        Halting(counters(), lambda: 1 / 0).step(lambda: total.add_(5))
    assert total.item() == 5


@contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
        assert signal.getsignal(number) is handler
    finally:
        signal.signal(number, previous)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_handler_finds_every_parameter_and_its_state_at_one_step(number):
    optimizer, seen = Halting(counters(), lambda: signal.raise_signal(number)), []
    with handling(number, lambda *_: seen.append(steps_in(optimizer))):
        optimizer.step()
    assert seen == [{1}] * 3


def test_a_handler_that_raises_does_so_after_the_step():
    optimizer = Halting(counters(), lambda: signal.raise_signal(signal.SIGTERM))
    with handling(signal.SIGTERM, lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        optimizer.step()
    assert steps_in(optimizer) == {1}


@pytest.mark.own_pool
@pytest.mark.parametrize(
    ("handler", "said"),
    [("print(torch.ones(1).to('tutti').item())", "1.0\n2.0\n"), ("tutti.configure(devices='cpu')", "refused\n2.0\n")],
)
def test_a_handler_that_runs_while_the_pool_starts_does_not_hang(handler, said):
    result = run_script(
        f"""
        import signal, sys, torch, tutti

        sys.path.append({os.path.dirname(__file__)!r})
        import injection

        def handler(*_):
            injection.reset()
            try:
                {handler}
            except tutti.Error as error:
                print("refused" if "while a pool is starting" in str(error) else error)

        tutti.configure(devices="2xsim")
        injection.inject(injection.STALL, 1)
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 1)
        print(torch.full((1,), 2.0).to("tutti").item())
        """
    )
    assert result.stdout == said, result.stderr


def test_another_thread_can_read_in_the_middle_of_a_step_without_cutting_it():
    def between():
        seen.append(other.submit(lambda: (tutti.synchronize(), parameters[0][0].item())[1]).result())
        if len(seen) == 2:
            raise KeyboardInterrupt

    parameters, seen = counters(), []
    with ThreadPoolExecutor(1) as other, pytest.raises(KeyboardInterrupt):
        (optimizer := Halting(parameters, between)).step()
    assert seen == [1, 1]
    assert steps_in(optimizer) == {0}


@pytest.mark.one_in(2)
@pytest.mark.own_pool
@pytest.mark.parametrize("fault", [injection.NO_MORE_MEMORY, injection.LAUNCH_ERROR], ids=["memory", "launch"])
@pytest.mark.parametrize(("pool", "strategy"), [("1xsim", "auto"), ("2xsim", "data"), ("2xsim", "pipeline")])
def test_an_update_is_whole_wherever_a_device_first_refuses(pool, strategy, fault, monkeypatch):
    monkeypatch.setenv("TUTTI_GRAPHS", "off")
    tutti.configure(devices=pool, strategy=strategy)

    def trained(device, steps):
        torch.manual_seed(0)
        model = mlp(5, 8, 3).to(device)
        optimizer = optim.AdamW([{"params": [parameter]} for parameter in model.parameters()], 0.1, amsgrad=True)
        for _ in range(steps):
            descend(loss_of(model), optimizer).item()
        return model, optimizer

    before, after = state_of(*trained("cpu", 2)), state_of(*trained("cpu", 3))
    dropped = 0
    for occasion in range(1, 1000):
        model, optimizer = trained("tutti", 2)
        tutti.synchronize()
        injection.inject(fault, occasion)
        message = ""
        try:
            descend(loss_of(model), optimizer)
            tutti.synchronize()
        except tutti.Error as error:
            message = str(error)
        is_over = injection.is_pending()
        injection.reset()
        assert "half done" not in message
        state = state_of(model, optimizer)
        is_dropped = all(each["step"] == 2 for each in state[1].values())
        assert message or not is_dropped
        torch.testing.assert_close(state, before if is_dropped else after)
        dropped += is_dropped
        if is_over:
            break
    assert is_over and dropped > 5
