"""For tests of what only accelerators do. They run on sim, unless the pool under test is of GPUs."""

import ctypes
import functools
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest

import parity
import tutti


def on_gpus():
    return parity.POOL.kind == "cuda"


def use(count):
    tutti.configure(devices=parity.devices(count) if on_gpus() else f"{count}xsim")


@functools.cache
def sim():
    library = ctypes.CDLL(str(Path(tutti._C.__file__).with_name("libtutti_sim.so")))
    library.tutti_sim_ops.restype = ctypes.c_char_p
    for name in ("launches", "staged_copies"):
        getattr(library, f"tutti_sim_{name}").restype = ctypes.c_int64
    return library


def launches_so_far():
    names = sim().tutti_sim_ops().split()
    return +Counter({name.decode().removeprefix("aten::"): sim().tutti_sim_launches(name) for name in names})


@contextmanager
def launches():
    """Counts sim's kernels by op, and checks that every copy is a plain one."""
    if on_gpus():
        pytest.skip("only sim counts launches")
    tutti.synchronize()
    counts, before, staged = Counter(), launches_so_far(), sim().tutti_sim_staged_copies()
    yield counts
    tutti.synchronize()
    counts.update(launches_so_far() - before)
    assert sim().tutti_sim_staged_copies() == staged


@contextmanager
def launching(*ops):
    """On sim, each of these ops must run on a device."""
    if on_gpus():
        yield
        return
    with launches() as counts:
        yield
    assert set(ops) <= set(counts)
