"""Threads, forks, interrupts and the end of the process."""

import gc
import multiprocessing
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import tutti
from parity import assert_matches_cpu, on_cpu, run_script

pytestmark = [
    pytest.mark.own_pool,
    pytest.mark.filterwarnings("ignore:This (DataLoader will create|process .* is multi-threaded)"),
]


def step(model, optimizer, batch):
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    return loss


def test_a_loader_with_forked_workers_and_pinned_batches(float64):
    def program(device):
        model = nn.Linear(3, 2).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        data = TensorDataset(torch.randn(20, 3))
        loader = DataLoader(data, 7, shuffle=True, num_workers=2, pin_memory=True, multiprocessing_context="fork")
        for _ in range(2):
            for (batch,) in loader:
                assert batch.is_pinned()
                step(model, optimizer, batch.to(device, non_blocking=True))
        return model.state_dict()

    assert_matches_cpu(program)


@pytest.mark.parametrize("device", ["cpu", "tutti"])
@pytest.mark.skipif(torch.cuda.is_available(), reason="nn.DataParallel takes the GPUs")
def test_data_parallel_leaves_a_model_where_it_is(device):
    model = nn.Linear(3, 2).to(device)
    x = torch.ones(4, 3, device=device)
    assert torch.equal(nn.DataParallel(model)(x), model(x))


def test_a_forked_worker_cannot_use_the_pool():
    loader = DataLoader(TensorDataset(torch.ones(4, 3).to("tutti")), 2, num_workers=1, multiprocessing_context="fork")
    with pytest.raises(tutti.Error, match="forked process"):
        list(loader)


def test_sharing_with_another_process_is_refused():
    sender, _ = multiprocessing.Pipe()
    with pytest.raises(tutti.Error, match=r"another process.*\.cpu\(\)"):
        sender.send(torch.ones(4, device="tutti"))


def test_threads_train_their_own_models_at_once(float64):
    def train(job):
        model, batches = job
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        return [step(model, optimizer, batch.to(model.weight.device)).item() for batch in batches], model.weight

    def program(device):
        jobs = [(nn.Linear(3, 2 + i % 2).to(device), torch.randn(12, 7, 3)) for i in range(4)]
        with ThreadPoolExecutor(4) as threads:
            return list(threads.map(train, jobs))

    assert_matches_cpu(program)


def test_threads_share_a_model(float64):
    def program(device):
        model = nn.Linear(3, 2).to(device)

        def work(batch):
            output = model(batch.to(device))
            output.square().sum().backward()
            return on_cpu(output)

        with ThreadPoolExecutor(4) as threads:
            return list(threads.map(work, torch.randn(60, 7, 3))), model.weight.grad

    assert_matches_cpu(program)


def test_models_that_are_redefined_give_their_memory_back():
    def held():
        gc.collect()
        tutti.synchronize()
        tutti.reset_stats()
        return sum(device["peak_bytes"] for device in tutti.stats()["devices"])

    before = held()
    for width in range(100, 110):
        model = nn.Linear(100, width).to("tutti")
        optimizer = torch.optim.Adam(model.parameters())
        step(model, optimizer, torch.ones(9, 100).to("tutti"))
    assert held() > before + model.weight.nbytes
    del model, optimizer
    assert held() <= before


def test_importing_changes_nothing_for_the_cpu_and_a_child_may_start_its_own_pool():
    script = """
        import os, sys, torch, tutti
        assert not {"torch._dynamo", "torch._inductor"} & set(sys.modules)

        def workers():
            tasks = os.listdir("/proc/self/task")
            return sum(open(f"/proc/self/task/{task}/comm").read().startswith("tutti") for task in tasks)

        def in_child(work):
            if (child := os.fork()) == 0:
                print(work(), flush=True)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0

        def on_tutti():
            return (torch.ones(3, device="tutti") * 2).sum().item()

        in_child(on_tutti)
        torch.manual_seed(1)
        x = next(iter(torch.utils.data.DataLoader([1.0], pin_memory=True))).requires_grad_()
        x.sum().backward()
        print(workers(), flush=True)
        pending = torch.ones(3, device="tutti") * on_tutti()
        in_child(lambda: torch.ones(2).pin_memory().sum().item())
        print(pending.sum().item())
    """
    result = run_script(script, TUTTI_DEVICES="2xcpu")
    assert (result.returncode, result.stdout.split()) == (0, ["6.0", "0", "2.0", "18.0"]), result.stderr


def test_exit_with_an_unread_error_and_pending_work():
    script = """
        import sys, torch, tutti
        rows = torch.nn.Embedding(4, 2).to("tutti")(torch.tensor([9], device="tutti"))
        # The run must outlast the launch, which would raise an error that was known by its end.
        slow = torch.eye(1000, dtype=torch.float64).to("tutti").matrix_power(64)
        tutti._C.optimizer_stepped()  # launches without waiting
        pending = torch.ones(3, device="tutti") + 1
        sys.exit(3)
    """
    result = run_script(script, TUTTI_DEVICES="2xcpu")
    assert result.returncode == 3
    assert "never read" in result.stderr
    assert "embedding" in result.stderr


def test_exit_by_an_exception_while_daemon_threads_wait():
    # The threads call no op, since PyTorch itself aborts if a daemon thread is in one at exit, on any device.
    script = """
        import threading, torch, tutti

        def wait():
            while True:
                tutti.synchronize()

        x = identity = torch.eye(400).to("tutti")
        for _ in range(100):
            x = x @ identity
        tutti._C.optimizer_stepped()  # launches without waiting
        for _ in range(4):
            threading.Thread(target=wait, daemon=True).start()
        raise KeyError("the end")
    """
    result = run_script(script, TUTTI_DEVICES="2xcpu")
    assert result.returncode == 1, result.stderr
    assert result.stderr.endswith("KeyError: 'the end'\n")


def test_a_wait_is_not_held_up_by_work_that_comes_after_it():
    busy, waited = threading.Event(), threading.Event()

    def keep_the_queue_full():
        x = identity = torch.eye(400).to("tutti")
        for launches in range(2000):
            x = x @ identity
            tutti._C.optimizer_stepped()
            if launches > 3:
                busy.set()
            if waited.is_set():
                return True
        return False

    with ThreadPoolExecutor(1) as threads:
        overtaken = threads.submit(keep_the_queue_full)
        assert busy.wait(60)
        tutti.synchronize()
        waited.set()
        assert overtaken.result()


def test_a_wait_can_be_interrupted_and_taken_up_again():
    x = identity = torch.eye(400).to("tutti")
    for _ in range(200):
        x = x @ identity

    def interrupt(signum, frame):
        raise KeyboardInterrupt

    finished = []
    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            # Python runs no handler of its own accord between the end of this wait and the append.
            finished.extend(map(torch.Tensor.cpu, [x]))
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert not finished
    assert torch.equal(x.cpu(), torch.eye(400))
