"""On an accelerator, an op that can fail on its data runs on the device, and fails as it does on the CPU."""

import re
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import accelerators
import tutti
from parity import assert_matches_cpu, assert_split

ROWS, COLUMNS = 6, 5


class Case(NamedTuple):
    call: object
    """Takes a float matrix, and a vector with a value for each of its rows."""
    kernel: str
    good: tuple = (0, 4, 2, 3, 1, 4)
    bad: tuple = (5, -1, 2**40)


def value(x):
    return x.detach()[0, 0]


def rows(i):
    return torch.arange(ROWS, device=i.device)


EITHER_END = {"good": (0, -5, 2, -1, 1, 4), "bad": (5, -6)}
PROBABILITIES = {"good": (0.0, 1.0, 0.5, 0.2, 0.9, 0.3), "bad": (1.5, -0.1, float("nan"))}
DIVISORS = {"good": (1, -2, 3, 7, -1, 2), "bad": (0,)}
CASES = {
    "embedding": Case(lambda x, i: F.embedding(i, x.T), "embedding_dense_backward"),
    "embedding by int32": Case(lambda x, i: F.embedding(i.int(), x.T, padding_idx=2), "index_select", bad=(5, -1)),
    "labels": Case(F.nll_loss, "nll_loss_backward"),
    "byte labels": Case(lambda x, i: F.nll_loss(x, i.byte()), "nll_loss_forward", bad=(5, 156)),
    "ignored labels": Case(F.cross_entropy, "nll_loss_forward", (0, -100, 4, -100, 1, 2), (-1, -101, 5)),
    "ignored class": Case(lambda x, i: F.nll_loss(x, i, ignore_index=4), "nll_loss_forward", bad=(5, -100)),
    "ignored 255": Case(
        lambda x, i: F.nll_loss(x, i, value(x).exp() + x.detach()[0].exp(), ignore_index=255),
        "nll_loss_forward",
        (0, 255, 4, 3, 255, 2),
        (5, 254, 256, -1),
    ),
    "label planes": Case(lambda x, i: F.nll_loss(x[:, :, None, None], i[:, None, None]), "nll_loss2d_backward"),
    "margin": Case(F.multi_margin_loss, "multi_margin_loss_backward"),
    "index_select": Case(lambda x, i: x.T.index_select(0, i), "index_select"),
    "index_add": Case(lambda x, i: x[0].index_add(0, i, x[:, 0]), "index_add"),
    "index_reduce": Case(lambda x, i: x.T.detach().index_reduce(0, i, (x @ x.T).detach(), "amax"), "index_reduce"),
    "index_copy": Case(lambda x, i: x.index_copy(1, i[3:], x[:, :3] * 2), "index_copy"),
    "index_fill": Case(lambda x, i: x.index_fill(1, i[3:], 2), "index_fill_.int_Scalar", **EITHER_END),
    "index_fill by tensor": Case(lambda x, i: x.index_fill(-1, i[3:], value(x)), "where.self", **EITHER_END),
    "gather": Case(lambda x, i: x.gather(1, i[:, None].expand(-1, 3)), "gather"),
    "scatter": Case(lambda x, i: x.scatter(1, i[:, None], x[:, :1] * 2), "scatter.src"),
    "scatter a value": Case(lambda x, i: x.scatter(-1, i[:, None], 3), "scatter.value"),
    "scatter_add": Case(lambda x, i: x.scatter_add(1, i[:, None], x[:, :1]), "scatter_add"),
    "scatter_reduce": Case(lambda x, i: x.scatter_reduce(1, i[:, None], x[:, :1], "amin"), "scatter_reduce.two"),
    "index": Case(lambda x, i: x[rows(i), i], "index.Tensor", **EITHER_END),
    "index_put": Case(lambda x, i: x.index_put((rows(i), i), x[:, 0] * 2, True), "_index_put_impl_", **EITHER_END),
    "take": Case(lambda x, i: x.detach().take(i), "take", (0, -30, 29, 7, -1, 3), (30, -31)),
    "put": Case(lambda x, i: x.put(i, x[:, 0] * 2, True), "put_", (0, -30, 29, 7, -1, 3), (30, -31)),
    "masked_scatter": Case(
        lambda x, i: x.detach().masked_scatter(i[:, None] > 2, x.detach()[:3] * 2),
        "index.Tensor",
        (0, 4, 2, 3, 4, 1),
        (4,),
    ),
    "several labels": Case(
        lambda x, i: F.multilabel_margin_loss(x, i[:, None].expand(-1, COLUMNS).contiguous()),
        "multilabel_margin_loss_backward",
        (0, -1, 2, 3, 1, 4),
        (5, -2),
    ),
    "sorter": Case(
        lambda x, i: torch.searchsorted(x[:, 0].sort().values, x[0], sorter=i),
        "searchsorted.Tensor",
        (*range(6),),
        (6, -1),
    ),
    "bags": Case(lambda x, i: F.embedding_bag(i.view(2, 3), x.T), "_embedding_bag_dense_backward"),
    "bags of maxima": Case(lambda x, i: F.embedding_bag(i.view(2, 3), x.T, mode="max"), "_embedding_bag"),
    "weighted bags": Case(
        lambda x, i: F.embedding_bag(i.view(2, 3), x.T, mode="sum", per_sample_weights=x[:2, :3]),
        "_embedding_bag_per_sample_weights_backward",
    ),
    "offsets": Case(
        lambda x, i: F.embedding_bag(rows(i) % COLUMNS, x.T, i), "_embedding_bag", (0, 0, 1, 3, 3, 5), (7, 2**40)
    ),
    "unpool": Case(lambda x, i: F.max_unpool1d(x[:, None, :1], i[:, None, None], 5), "max_unpool2d"),
    "input": Case(lambda x, p: F.binary_cross_entropy(p, x[:, 0].sigmoid()), "binary_cross_entropy", **PROBABILITIES),
    "target": Case(lambda x, p: F.binary_cross_entropy(x[:, 0].sigmoid(), p), "binary_cross_entropy", **PROBABILITIES),
    "floor_divide": Case(lambda x, i: (x * 9).long() // i[:, None], "floor_divide", **DIVISORS),
    "truncation": Case(lambda x, i: rows(i).div(i, rounding_mode="trunc"), "div.Tensor_mode", **DIVISORS),
    "remainder": Case(lambda x, i: rows(i) % i, "remainder.Tensor", **DIVISORS),
    "fmod": Case(lambda x, i: rows(i).fmod(i), "fmod.Tensor", **DIVISORS),
}

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")


@pytest.fixture(autouse=True)
def two_accelerators(pool, float64):
    accelerators.use(2)


def run(case, values, device):
    x = torch.randn(ROWS, COLUMNS, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()
    result = case.call(x, torch.tensor(values).to(device))
    if result.requires_grad:
        result.square().sum().backward()
    return result, x.grad


def assert_fails_as_on_the_cpu(program):
    """And by a plain `tutti.Error`: a device-side assert would be a `DeviceError`."""
    with pytest.raises((IndexError, RuntimeError)) as on_cpu:
        program("cpu")
    with pytest.raises(tutti.Error, match=r"on (sim|cuda):\d failed: ") as caught:
        _kept = program("tutti")
        tutti.synchronize()
    assert caught.type is tutti.Error
    message = re.search(r"failed: (.*?)( \(called at|$)", str(caught.value))[1]
    assert message in str(on_cpu.value)


@pytest.mark.parametrize("name", CASES)
def test_bad_values_give_the_cpus_message_and_good_ones_its_result(name, kernels):
    case = CASES[name]
    for bad in case.bad:
        assert_fails_as_on_the_cpu(lambda device, bad=bad: run(case, (*case.good[:-1], bad), device))
    is_generated = kernels == "auto" and case.kernel in ("nll_loss_forward", "nll_loss_backward")
    with accelerators.launching("clamp" if is_generated else case.kernel):
        assert_matches_cpu(lambda device: run(case, case.good, device))


@pytest.mark.parametrize("name", ["embedding", "ignored labels", "ignored 255", "target", "remainder"])
@pytest.mark.own_pool
def test_many_values_are_reduced_on_the_device(name):
    case, count = CASES[name], 6 * 6000
    call = (lambda x, i: i.abs() % i) if name == "remainder" else case.call

    def program(device, last=case.good[-1]):
        values = torch.tensor(case.good).repeat(count // 6)
        values[-1] = last
        x = torch.randn(COLUMNS if name == "embedding" else count, COLUMNS)
        return call(x.to(device), values.to(device))

    for bad in case.bad:
        assert_fails_as_on_the_cpu(lambda device, bad=bad: program(device, bad))
    with accelerators.launching("all" if name == "remainder" else "aminmax.out"):
        assert_matches_cpu(program)


def test_the_message_has_the_users_line_and_no_gradient_is_made_up():
    x = torch.randn(ROWS, COLUMNS).to("tutti").requires_grad_()
    loss = F.cross_entropy(x, torch.tensor([0, 1, 2, 3, 4, 7]).to("tutti"))
    loss.backward()
    with pytest.raises(tutti.Error, match=r"Target 7 is out of bounds.*test_bad_data\.py:\d+"):
        tutti.synchronize()
    for lost in (loss, x.grad):
        with pytest.raises(tutti.Error):
            lost.cpu()


@pytest.mark.parametrize("accumulate", [False, True])
def test_a_write_through_a_mask_does_not_count_what_it_picks(accumulate, kernels):
    def program(device):
        x, mask = torch.randn(ROWS, COLUMNS, 2).to(device), (torch.rand(ROWS, COLUMNS) < 0.5).to(device)
        y = x.clone()
        torch.ops.aten.index_put_(y, [None, mask[0]], torch.tensor(3.0))
        filled = x.masked_fill(mask[..., None], x[1, 1, 1])
        return x.index_put((mask,), x[0, 0, :1], accumulate), y, filled

    with accelerators.launches() as counts:
        assert_matches_cpu(program)
    assert counts["where.self"] + sum(count for op, count in counts.items() if op.startswith("tutti_")) >= 3
    assert not [op for op in counts if op.lstrip("_").startswith(("index_put", "masked_fill"))]


def test_a_bad_parameter_of_a_distribution_is_named():
    with pytest.raises(tutti.Error, match=r"expects all elements of p to be in \[0, 1\]"):
        torch.tensor([0.5, 0.1, 1.5]).to("tutti").bernoulli().cpu()
    assert torch.tensor([0.0, 1.0, 1.0]).to("tutti").bernoulli().tolist() == [0, 1, 1]


def test_only_integers_cannot_be_divided_by_zero():
    assert_matches_cpu(lambda device: torch.arange(ROWS).to(device) % 2)
    assert_fails_as_on_the_cpu(lambda device: torch.arange(ROWS).to(device) % 0)
    with accelerators.launching("floor_divide"):
        assert_matches_cpu(lambda device: torch.randn(ROWS).to(device) // torch.arange(ROWS).to(device))


@pytest.mark.parametrize("offsets", [(1, 2, 4), (0, 4, 2), (0, -1, 4)], ids=str)
def test_offsets_that_do_not_rise_from_zero_are_refused(offsets):
    table, indices = torch.randn(5, 4).to("tutti"), torch.arange(5).to("tutti")
    with pytest.raises(tutti.Error, match="offsets") as caught:
        F.embedding_bag(indices, table, torch.tensor(offsets).to("tutti")).cpu()
    assert caught.type is tutti.Error


@pytest.mark.parametrize("on_cpus", [False, True])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("last_offset", [False, True])
@pytest.mark.parametrize(("mode", "padding"), [("sum", None), ("sum", 2), ("mean", 2), ("max", None), ("max", 2)])
def test_empty_and_padded_bags(mode, padding, last_offset, sparse, on_cpus):
    def program(device):
        table = torch.randn(5, 4, dtype=torch.float32).to(device).requires_grad_()
        indices, offsets = torch.tensor([1, 2, 2, 4, 0, 1]), torch.tensor([0, 2, 2, 3] + [6] * last_offset)
        options = {"mode": mode, "padding_idx": padding, "include_last_offset": last_offset}
        arguments = indices.to(device, torch.int32), table, offsets.to(device, torch.int32)
        bags = F.embedding_bag(*arguments, sparse=sparse and mode != "max", **options)
        bags.backward(torch.randn(bags.shape, dtype=torch.float32).to(device))
        return bags, table.grad.cpu().to_dense(), F.embedding_bag(arguments[0], table.detach(), arguments[2], **options)

    if on_cpus:
        tutti.configure(devices="2xcpu")
    assert_matches_cpu(program, rtol=1e-5, atol=1e-6)
    assert not [op for op in tutti.stats()["unsplit_ops"] if "bag" in op]


def ctc_step(device, lengths, last_label=1):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(4, 8, 3, generator=generator).to(device)
    weight = torch.randn(3, COLUMNS, generator=generator).to(device).requires_grad_()
    targets = torch.tensor([[1, 2, -100, -1], [3, 3, 4, 77], [4, 1, 1, 0], [2, last_label, 2, 0]]).to(device)
    loss = F.ctc_loss((x @ weight).log_softmax(2).transpose(0, 1), targets, [8, 7, 8, 5], lengths)
    loss.backward()
    tutti.synchronize()
    return loss, weight.grad


def test_ctc_loss_is_split_and_new_lengths_need_no_new_plan():
    plans = []
    for lengths in ([2, 3, 1, 3], [1, 2, 0, 2]):
        with accelerators.launching("_ctc_loss", "_ctc_loss_backward"):
            assert_matches_cpu(lambda device, lengths=lengths: ctc_step(device, lengths))
        plans.append(tutti.stats()["plans_built"])
    assert plans[0] == plans[1]
    assert_split(least=0.3)


def test_ctc_loss_refuses_a_label_that_is_no_class():
    with pytest.raises(tutti.Error, match=r"label that is not in \[0, 5\)") as caught:
        _kept = ctc_step("tutti", [2, 3, 1, 3], last_label=2**40)
    assert caught.type is tutti.Error


def test_an_op_without_a_rule_that_only_computes_with_integers_stays_on_the_device():
    # The first call of such an op runs at once on the host, to learn its shapes.
    with accelerators.launching("trace"):
        assert_matches_cpu(lambda device: [torch.arange(9).view(3, 3).to(device).trace() for _ in range(2)])


def test_what_has_no_guard_runs_on_the_host():
    case = Case(lambda x, i: F.embedding(i, x.detach().T.clone(), max_norm=1), "", (0, 1, 2, 3, 4, 4))
    for _ in range(2):
        assert_matches_cpu(lambda device: run(case, case.good, device))
    with pytest.raises((RuntimeError, IndexError)) as caught:
        _kept = run(case, (0, 1, 2, 3, 4, 70), "tutti")
        tutti.synchronize()
    assert not isinstance(caught.value, tutti.DeviceError)
    assert_matches_cpu(lambda device: run(case, case.good, device))


def test_a_failed_batch_norm_input_leaves_the_running_statistics_as_they_were():
    model = torch.nn.Sequential(torch.nn.Embedding(COLUMNS, 3), torch.nn.BatchNorm1d(2)).to("tutti")
    model(torch.tensor([[0, 1], [2, 3]]).to("tutti")).cpu()
    before = model[1].running_mean.cpu(), model[1].running_var.cpu()
    with pytest.raises(tutti.Error, match="index out of range"):
        _kept = model(torch.tensor([[0, 1], [2, 7]]).to("tutti"))
        tutti.synchronize()
    torch.testing.assert_close((model[1].running_mean.cpu(), model[1].running_var.cpu()), before, rtol=0, atol=0)
