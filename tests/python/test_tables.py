"""Reading or writing a few rows of a large table costs what those rows do."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import parity
import tutti
from parity import assert_matches_cpu

ROWS, WIDTH = 20_000, 24
TABLE_BYTES = ROWS * WIDTH * 4

WRITES = {
    "index_put": lambda table, index, rows: table.__setitem__(index, rows),
    "index_put_number": lambda table, index, rows: table.__setitem__(index, 3.0),
    "index_put_elements": lambda table, index, rows: table.index_put_((index, index % WIDTH), rows[:, 0], True),
    "index_add": lambda table, index, rows: table.index_add_(0, index, rows, alpha=2),
    "index_copy": lambda table, index, rows: table.index_copy_(0, index, rows),
    "index_fill": lambda table, index, rows: table.index_fill_(0, index, 3),
    "scatter": lambda table, index, rows: table.scatter_(0, index[:, None].expand_as(rows), rows),
    "scatter_add": lambda table, index, rows: table.scatter_add_(0, index[:, None].expand_as(rows), rows),
    "scatter_reduce": lambda table, index, rows: table.scatter_reduce_(0, index[:, None].expand_as(rows), rows, "amax"),
    "from_itself": lambda table, index, rows: table.__setitem__(index, table[index.flip(0)] + rows),
}


def draw(device):
    return torch.randperm(ROWS)[:8].to(device), torch.randn(8, WIDTH).to(device)


def assert_no_copy_of_the_table(tables=1):
    devices = tutti.stats()["devices"]
    assert sum(device["peak_bytes"] for device in devices) < (tables + 0.4) * TABLE_BYTES
    assert sum(device["bytes_sent"] for device in devices) < TABLE_BYTES / 10


@pytest.fixture(params=["cpu", "sim"])
def own_pool(request):
    """A new one, which holds nothing of other tests'."""
    tutti.configure(devices=f"2x{request.param}", strategy="auto")


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_writes_match_the_cpu(write):
    def program(device):
        table = torch.randn(ROWS, WIDTH).to(device)
        seen = []
        for _ in range(3):
            index, rows = draw(device)
            before = table[index]
            write(table, index, rows)
            write(table, *draw(device))
            seen.append((before, table[index].cpu()))
        return table, seen

    assert_matches_cpu(program, atol=1e-6)


@pytest.mark.own_pool
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_writes_are_in_place(write, own_pool):
    table = torch.zeros(ROWS, WIDTH, device="tutti")
    for step in range(6):
        if step == 3:
            tutti.reset_stats()
        index, rows = draw("tutti")
        write(table, index, rows)
        F.cross_entropy(rows, index % WIDTH).item()
        table[5, 0].item()
    assert_no_copy_of_the_table()


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_bad_index_changes_nothing_and_leaves_earlier_writes(write):
    expected = torch.randn(ROWS, WIDTH)
    table = expected.to("tutti") + 0
    for is_bad in (False, True):
        index, rows = draw("cpu")
        write(expected, index, rows)
        write(table, index.to("tutti"), rows.to("tutti"))
        if not is_bad:
            tutti.synchronize()
    index[-1] = ROWS
    with pytest.raises(tutti.Error, match="out of"):
        write(table, index.to("tutti"), rows.to("tutti"))
        tutti.synchronize()
    torch.testing.assert_close(table.cpu(), expected)


def test_an_index_beside_an_empty_one_may_be_anything():
    def program(device):
        table = torch.zeros(ROWS, WIDTH, device=device)
        table.index_add_(0, *draw(device))
        nothing, far = torch.empty(0, dtype=torch.long).to(device), torch.tensor([999]).to(device)
        table[nothing, far] = 1
        return table[nothing, far], table

    assert_matches_cpu(program)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 0, 1)])
def test_windows_are_read_from_the_shards_that_have_them(order, devices):
    def program(device):
        x = torch.randn(50, 40, 30).permute(order).to(device) * 2
        tutti.synchronize()
        last = len(x) - 1
        return [x[index].cpu() for index in (0, last, slice(9, 27), (3, 4, 5), (..., 7), (slice(None), 2, 3))]

    assert_matches_cpu(program)


@pytest.mark.own_pool
def test_reading_one_element_downloads_little():
    tutti.configure(devices="2xsim")
    table = torch.arange(ROWS * WIDTH, device="tutti").view(ROWS, WIDTH) + 1
    tutti.synchronize()
    with torch.profiler.profile(profile_memory=True) as profile:
        assert table[ROWS - 1, 2].item() == (ROWS - 1) * WIDTH + 3
    assert max(event.cpu_memory_usage for event in profile.events()) < 4096


@pytest.mark.own_pool
@pytest.mark.parametrize(("optimizer", "tables"), [(optim.SGD, 1), (optim.SparseAdam, 3)])
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_sparse_optimizers_touch_only_their_rows(optimizer, tables, own_pool):
    def program(device):
        table = nn.Embedding(ROWS, WIDTH, sparse=True).to(device)
        updater = optimizer(table.parameters(), lr=0.1)
        for step in range(8):
            if step == 4:
                tutti.reset_stats()
            table(torch.randint(100, (16,)).to(device)).square().sum().backward()
            updater.step()
            updater.zero_grad()
        if device == "tutti":
            assert_no_copy_of_the_table(tables)
        return table.weight

    assert_matches_cpu(program, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("mask_shape", [(6, 5, 1), (6, 5, 4), (4,), ()])
def test_masked_scatter_and_its_gradients_are_split(mask_shape, float64):
    def program(device):
        x, source = (torch.randn(*shape).to(device).requires_grad_() for shape in ((6, 5, 4), (13, 10)))
        y = x.masked_scatter((torch.rand(mask_shape) < 0.6).to(device), source)
        y.square().sum().backward()
        return y, x.grad, source.grad

    assert_matches_cpu(program)
    assert tutti.stats()["unsplit_ops"] == {}
    assert parity.POOL.strategy != "data" or min(parity.shares()) > 0
