"""Presses Ctrl-C in each kind of wait, in a process of its own, and prints what became of them as JSON."""

import json
import os
import signal
import sys
import time

import torch

import injection
import tutti


def weight():
    w = (torch.ones(3, device="tutti") * 2).requires_grad_()
    tutti.synchronize()
    return w


def read(stall):
    w = weight()
    stall()
    (w * 2).sum().item()


def back_pressure(stall):
    w = weight()
    sgd = torch.optim.SGD([w], lr=0.1)
    stall()
    while True:
        w.grad = torch.ones_like(w)
        sgd.step()


def backward_hook(stall):
    def hook(gradient):
        stall()
        gradient.sum().item()

    y = weight() * 2
    y.register_hook(hook)
    y.sum().backward()


def backward_hook_on_autograds_thread(stall):
    (weight() * 2).sum().backward()
    torch.autograd.set_multithreading_enabled(True)
    backward_hook(stall)


def pool_start(stall):
    stall()
    weight()


def busy_cpus(stall):
    tutti.configure(devices="2xcpu")
    x = identity = torch.eye(1000).to("tutti")
    for _ in range(4000):
        x = x @ identity
    tutti._C.optimizer_stepped()  # launches without waiting
    stall()
    x.cpu()


WAITS = [read, back_pressure, backward_hook, backward_hook_on_autograds_thread, pool_start, busy_cpus]


def be_interrupted(wait, pipe):
    def stall():
        injection.inject(injection.STALL, 1)
        os.write(pipe, b"waiting")

    signal.alarm(60)
    try:
        wait(stall)
    except KeyboardInterrupt:
        # A second KeyboardInterrupt would cut this short, as it would the saving of a checkpoint.
        time.sleep(0.001)
        os.write(pipe, b"interrupted")
        sys.exit(7)


def interrupt(wait):
    ours, theirs = os.pipe()
    if (child := os.fork()) == 0:
        be_interrupted(wait, theirs)
        sys.exit(0)
    os.close(theirs)
    os.read(ours, len(b"waiting"))
    time.sleep(0.52)
    os.kill(child, signal.SIGINT)
    sent = time.monotonic()
    said, answered = os.read(ours, 100).decode(), time.monotonic()
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return {"said": said, "code": code, "answer_seconds": answered - sent, "exit_seconds": time.monotonic() - sent}


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    tutti.configure(devices="2xsim")
    print(json.dumps({wait.__name__: interrupt(wait) for wait in WAITS}))
