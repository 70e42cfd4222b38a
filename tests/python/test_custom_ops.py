"""Other libraries' ops: those with a fake kernel are recorded, and those with a rule are split."""

import itertools

import pytest
import torch

import parity
import tutti
from parity import assert_matches_cpu

pytestmark = pytest.mark.usefixtures("float64")

_numbers = itertools.count()


def define(function, fake=None, mutates=()):
    op = torch.library.custom_op(f"tutti_tests::op{next(_numbers)}", function, mutates_args=mutates, device_types="cpu")
    if fake:
        op.register_fake(fake)
    return op


def rms_norm(x: torch.Tensor, weight: torch.Tensor | None, eps: float) -> torch.Tensor:
    normed = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return normed if weight is None else normed * weight


def product_and_sums(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return a @ b, a.sum(1)


def test_an_op_with_a_fake_kernel_is_part_of_its_step():
    op = define(rms_norm, rms_norm)
    assert_matches_cpu(lambda device: op(op(torch.randn(6, 4).to(device) + 1, None, 0.1), None, 0.2).sum())
    assert tutti.stats()["graphs_run"] == 1
    assert tutti.stats()["unsplit_ops"] == {op._qualname: 2}


def test_a_scalar_may_decide_a_shape():
    def first(x: torch.Tensor, share: float) -> list[torch.Tensor]:
        return [x[: int(share * len(x))].clone(), x * 2]

    op = define(first, first)
    assert_matches_cpu(lambda device: [op(torch.randn(8).to(device), share) for share in (0.25, 0.5, 0.25)])


def test_a_shape_that_depends_on_data_is_found_by_running():
    def positive(x: torch.Tensor) -> torch.Tensor:
        return x[x > 0]

    op = define(positive, lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))
    assert_matches_cpu(lambda device: [op(torch.randn(9).to(device)) for _ in range(3)])


def test_a_recorded_op_may_write_and_may_return_what_it_keeps():
    kept = torch.ones(5)

    def double(x: torch.Tensor) -> torch.Tensor:
        x.mul_(2)
        return kept

    op = define(double, torch.empty_like, ["x"])
    x = torch.arange(10.0).to("tutti")
    assert (op(x[::2]) + 1).tolist() == [2] * 5
    assert x.tolist() == [0, 1, 4, 3, 8, 5, 12, 7, 16, 9]
    assert kept.tolist() == [1] * 5


@pytest.mark.parametrize("fault", ["raises", "wrong_fake", "uses_tutti"])
def test_a_kernel_s_fault_is_reported_and_leaves_earlier_lines(fault):
    other = torch.ones(3, device="tutti")

    def faulty(x: torch.Tensor) -> torch.Tensor:
        if fault == "raises":
            raise ValueError("no such luck")
        return x[1:].clone() if fault == "wrong_fake" else other.cpu()

    op, x = define(faulty, torch.empty_like), torch.zeros(3, device="tutti")
    x += 1
    message = {"raises": "no such luck", "wrong_fake": "was recorded", "uses_tutti": "as an argument"}[fault]
    with pytest.raises(tutti.Error, match=message):
        op(x).cpu()
    assert x.tolist() == [1] * 3


@pytest.mark.parametrize("fake", [rms_norm, None], ids=["fake_kernel", "rule_alone"])
@pytest.mark.parametrize("has_weight", [True, False])
def test_a_rule_splits_an_op(fake, has_weight):
    op = define(rms_norm, fake)
    tutti.register_rule(op, "... d!, d -> ... d")

    def program(device):
        weight = torch.randn(4).to(device) if has_weight else None
        return op(torch.randn(6, 5, 4).to(device), weight, 0.1)

    assert_matches_cpu(program)
    assert tutti.stats()["unsplit_ops"] == {}
    parity.assert_shared(0.2)


@pytest.mark.own_pool
@pytest.mark.parametrize(("rule", "is_split"), [("m k+, k n! -> m n, m", True), ("m k, k n -> m n, m", False)])
def test_only_a_word_marked_as_summed_gives_partial_sums(rule, is_split):
    op = define(product_and_sums, product_and_sums)
    tutti.register_rule(op._qualname, rule)
    assert_matches_cpu(lambda device: op(torch.randn(1, 600).to(device), torch.randn(600, 2).to(device)))
    assert (min(parity.shares()) > 0) == is_split


@pytest.mark.parametrize(
    ("rule", "fault"),
    [
        ("m k, k n", "no `->`"),
        ("m k -> m, m", "has 2 tensor arguments, and the rule has 1"),
        ("m k, k n -> m n", "has 2 results, and the rule has 1"),
        ("m k, k n -> m z, m", "no argument has `z`"),
        ("m m, k n -> m n, m", "`m` twice"),
        ("m ..., k n -> m n, m", "must come first"),
        ("m k*, k n -> m n, m", "not a word"),
        (None, "a rule as text"),
    ],
)
def test_a_wrong_rule_is_explained(rule, fault):
    with pytest.raises(tutti.Error, match=fault):
        tutti.register_rule(define(product_and_sums), rule)


@pytest.mark.parametrize(("op", "fault"), [("nowhere::nothing", "no such op"), (torch.ops.aten.mm, "own ops")])
def test_only_other_libraries_ops_take_a_rule(op, fault):
    with pytest.raises(tutti.Error, match=fault):
        tutti.register_rule(op, "m k+, k n -> m n")


@pytest.mark.parametrize("by_name", [True, False])
def test_an_autocast_rule_for_cuda_applies(by_name):
    op = define(product_and_sums, product_and_sums)
    torch.library.register_autocast(op._qualname if by_name else op, "cuda", torch.bfloat16)
    a = torch.randn(3, 3, dtype=torch.float32)
    with torch.autocast("tutti"):
        actual = op(a.to("tutti"), a.to("tutti"))
    torch.testing.assert_close(parity.on_cpu(actual), op(a.bfloat16(), a.bfloat16()))
    assert op(a.to("tutti"), a.to("tutti"))[0].dtype == torch.float32


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_attention_gives_the_values_and_gradients_of_its_formula():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def program(device):
        q, k, v = (torch.randn(3, 2, 20, 16).to(device).requires_grad_() for _ in range(3))
        if device == "tutti":
            mask = create_block_mask(lambda batch, head, i, j: i >= j, None, None, 20, 20, device)
            y = flex_attention(q, k, v, lambda score, batch, head, i, j: score - 0.25 * head * (i - j), mask)
        else:
            distance = torch.arange(20)[:, None] - torch.arange(20)
            bias = (-0.25 * torch.arange(2)[:, None, None] * distance).masked_fill(distance < 0, -torch.inf)
            y = (q @ k.mT / 4 + bias).softmax(-1) @ v
        return y, torch.autograd.grad(y.sin().sum(), (q, k, v))

    assert_matches_cpu(program)
