import pytest
import torch

import tutti

pytest.register_assert_rewrite("parity")


def pytest_addoption(parser):
    parser.addoption("--all-samples", action="store_true", help="run every OpInfo sample, in several dtypes")
    parser.addoption("--programs", type=int, default=200, help="how many random programs to compare with the CPU")


@pytest.fixture(autouse=True)
def pool():
    """Every test starts on three devices with the batch split forced, since `auto` keeps small work on one."""
    tutti.configure(devices="3xcpu", strategy="data", timeout=120)
    tutti.reset_stats()
    torch.manual_seed(0)
    yield
    tutti.synchronize()


@pytest.fixture(params=[1, 2, 3, 4], ids="{}xcpu".format)
def devices(request):
    """Runs a test on pools of one to four devices."""
    tutti.configure(devices=f"{request.param}xcpu")
    return request.param


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
