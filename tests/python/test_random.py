import copy
import io
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import parity
import tutti
from parity import assert_shared, assert_split, on_cpu


def empty(*size, **options):
    return torch.empty(size, device="tutti", **options)


def ones(*size):
    return torch.ones(size, device="tutti")


def draw_everything():
    torch.manual_seed(1)
    drawn = []
    for size in [(1000,), (7, 301), (2, 5, 67), (1, 1, 9), ()]:
        for dtype in (torch.float32, torch.float64, torch.bfloat16):
            drawn += [empty(*size, dtype=dtype).uniform_(-1, 2), empty(*size, dtype=dtype).normal_(1, 2)]
        drawn += [
            torch.randn(size, dtype=torch.complex64, device="tutti"),
            torch.randint(-5, 1000, size, device="tutti"),
            empty(*size).exponential_(),
            torch.bernoulli(ones(*size) / 3),
            torch.normal(ones(*size), ones(*size) * 2),
            F.dropout(ones(*size), 0.3),
        ]
    drawn += [F.dropout2d(ones(5, 6, 2, 2)), F.alpha_dropout(ones(5, 6), training=True), nn.init.normal_(empty(9, 4))]
    tutti.synchronize()
    return on_cpu(drawn)


def test_draws_have_the_same_bits_on_any_pool_and_are_split():
    tutti.configure(devices="1xcpu")
    whole = draw_everything()
    for count in (2, 3, 4):
        tutti.configure(devices=parity.devices(count))
        tutti.reset_stats()
        torch.testing.assert_close(draw_everything(), whole, rtol=0, atol=0)
        assert tutti.stats()["unsplit_ops"] == {}
        assert_shared(0.1)


def test_a_mask_is_the_same_when_the_batch_is_an_inner_factor_of_a_dimension():
    def masked():
        torch.manual_seed(1)
        batch_first = torch.ones(7, 5, 33).to("tutti").cumsum(1).cumsum(2)
        return F.dropout(batch_first.transpose(0, 1).reshape(35, 33)).cpu()

    pieces = masked()
    assert_shared(0.2)
    tutti.configure(strategy="single")
    assert torch.equal(masked(), pieces)


def test_a_draw_does_not_depend_on_strides_and_leaves_the_rest_of_a_view_alone():
    expected = empty(6, 4).normal_().cpu()
    torch.manual_seed(0)
    base = torch.zeros(4, 12, device="tutti")
    base[:, ::2].t().normal_()
    assert torch.equal(base.cpu()[:, ::2].t(), expected)
    assert not base.cpu()[:, 1::2].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "fill, law",
    [
        (lambda x: x.uniform_(-2, 3), distributions.Uniform(-2, 3)),
        (lambda x: x.normal_(1, 3), distributions.Normal(1, 3)),
        (lambda x: x.exponential_(2), distributions.Exponential(2)),
        (lambda x: torch.normal(x.fill_(1), 3), distributions.Normal(1, 3)),
        (lambda x: torch.normal(1, x.fill_(3)), distributions.Normal(1, 3)),
        (lambda x: torch.normal(torch.ones_like(x), x.fill_(3), out=x.new_empty(0)), distributions.Normal(1, 3)),
        (lambda x: torch.randn_like(x, dtype=x.dtype.to_complex()).imag, distributions.Normal(0, 0.5**0.5)),
        (lambda x: x.cauchy_(), distributions.Cauchy(0, 1)),
    ],
)
def test_draws_follow_their_law_and_are_uncorrelated(fill, law, dtype):
    count = 1 << 15
    first, second = (law.cdf(fill(empty(count, dtype=dtype)).cpu().double()) for _ in range(2))
    # Kolmogorov's statistic passes 2.3 once in 20,000 times.
    assert (first.sort().values - torch.arange(count) / count).abs().max() < 2.3 / math.sqrt(count)
    # At every lag, within one draw and between two, and for the magnitudes too, which Box-Muller could tie together.
    for change in (lambda u: u, lambda u: (u - 0.5).abs()):
        a, b = (torch.fft.rfft((v - v.mean()) / v.std()) for v in (change(first), change(second)))
        assert torch.fft.irfft(a * a.conj())[1:].abs().max() < 6 * math.sqrt(count)
        assert torch.fft.irfft(a * b.conj()).abs().max() < 6 * math.sqrt(count)


@pytest.mark.parametrize("p", [0, 0.001, 0.3, 1])
def test_bernoulli_has_its_mean(p):
    count = 200_000
    for drawn in (empty(count).bernoulli_(p), torch.bernoulli(ones(count) * p), empty(count).bernoulli_(ones(1) * p)):
        assert abs(drawn.sum().item() - p * count) <= 4.5 * math.sqrt(p * (1 - p) * count)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.bfloat16], ids=str)
def test_random_covers_the_same_values_as_on_the_cpu(dtype):
    for bounds in [(), (2,), (1, None)]:
        values = [torch.empty(8000, dtype=dtype, device=d).random_(*bounds).cpu().unique() for d in ("tutti", "cpu")]
        assert torch.equal(*values)


@pytest.mark.filterwarnings("ignore:to - 1 is out of bounds")
def test_draws_stay_in_their_range():
    counts = (torch.randint(-3, 4, (70_000,), device="tutti").cpu() + 3).bincount()
    assert len(counts) == 7 and (counts - 10_000).abs().max() < 450
    assert empty(20_000, dtype=torch.bfloat16).uniform_().max() < 1
    assert empty(20_000, dtype=torch.bfloat16).random_(0, 1024).max() < 1024
    every = empty(100, dtype=torch.int64).random_(-(2**63), None)
    assert every.min() < -(2**62) and every.max() > 2**62


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x.uniform_(2, 1),
        lambda x: x.half().uniform_(0, 1e6),
        lambda x: x.long().uniform_(),
        lambda x: x.normal_(0, -1),
        lambda x: x.long().normal_(),
        lambda x: x.bernoulli_(1.5),
        lambda x: x.long().bernoulli(),
        lambda x: x.exponential_(0),
        lambda x: x.random_(3, 3),
        lambda x: x.byte().random_(300),
        lambda x: x[:1].expand(3).uniform_(),
        lambda x: torch.normal(x, x[:2]),
        lambda x: torch.normal(x, -1),
    ],
)
def test_a_bad_argument_raises_at_the_call_as_on_the_cpu(mistake):
    with pytest.raises(RuntimeError) as stock:
        mistake(torch.ones(3))
    with pytest.raises(RuntimeError) as ours:
        mistake(ones(3))
    assert (ours.type, str(ours.value).splitlines()[0]) == (stock.type, str(stock.value).splitlines()[0])


def test_a_bad_parameter_on_the_device_raises_at_the_read():
    with pytest.raises(RuntimeError, match=r"p to be in \[0, 1\]"):
        torch.bernoulli(ones(5) * 2).cpu()
    with pytest.raises(RuntimeError, match="std >= 0"):
        torch.normal(0, -ones(5)).cpu()


def test_dropout_scales_what_it_keeps_and_so_does_its_gradient():
    x = (torch.rand(50, 200) + 1).to("tutti").requires_grad_()
    y = F.dropout(x, 0.2)
    y.sum().backward()
    x, y, grad = on_cpu([x, y, x.grad])
    assert (y == 0).float().mean() == pytest.approx(0.2, abs=0.02)
    torch.testing.assert_close(grad, (y != 0) * 1.25)
    torch.testing.assert_close(y, x * grad)


def test_training_with_dropout_is_split_and_planned_once(float64):
    def train():
        torch.manual_seed(0)
        model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3).to("tutti")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        plans = []
        for _ in range(5):
            optimizer.zero_grad()
            model(torch.randn(5, 7, 8, device="tutti")).tanh().mean().backward()
            optimizer.step()
            plans.append(tutti.stats()["plans_built"])
        assert plans[2] == plans[-1]
        return on_cpu(model.state_dict())

    split = train()
    assert_split()
    tutti.configure(devices="1xcpu")
    torch.testing.assert_close(train(), split, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_replays_dropout(reentrant, float64):
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 8), nn.Dropout()).to("tutti")

    def gradients(run):
        torch.manual_seed(1)
        model.zero_grad()
        x = torch.randn(7, 8, device="tutti", requires_grad=True)
        run(run(x)).square().sum().backward()
        return on_cpu([x.grad, [p.grad for p in model.parameters()], torch.rand(3, device="tutti")])

    torch.testing.assert_close(gradients(lambda x: checkpoint(model, x, use_reentrant=reentrant)), gradients(model))


def sample(generator=None):
    options = {"device": "tutti", "generator": generator}
    choices = torch.multinomial(ones(50), 5, generator=generator)
    return torch.cat([torch.rand(5, **options), torch.randperm(20, **options), choices]).tolist()


def test_the_default_generator_is_seeded_saved_and_forked():
    first = sample()
    state = torch.tutti.get_rng_state()
    with torch.random.fork_rng(device_type="tutti"):
        second = sample()
    assert sample() == second != first
    torch.tutti.set_rng_state(state)
    assert sample() == second
    torch.manual_seed(0)
    assert sample() == first
    torch.manual_seed(1 << 32)
    assert sample() != first


@pytest.mark.parametrize("device", ["tutti", "cpu"])
def test_a_generator_of_either_device_has_a_stream_of_its_own(device):
    default = torch.tutti.get_rng_state()
    generator = torch.Generator(device).manual_seed(5)
    first = sample(generator)
    file = io.BytesIO()
    torch.save(generator.get_state(), file)
    copies = [pickle.loads(pickle.dumps(generator)), copy.deepcopy(generator), generator.clone_state()]
    copies.append(torch.Generator(device).set_state(torch.load(io.BytesIO(file.getvalue()))))
    second = sample(generator)
    assert second != first
    assert [sample(each) for each in copies] == [second] * 4
    assert sample(generator.manual_seed(5)) == first
    assert torch.equal(torch.tutti.get_rng_state(), default)


def test_a_tutti_generator_serves_ops_on_the_cpu():
    def drawn(seed):
        generator = torch.Generator("tutti").manual_seed(seed)
        noise = torch.randn(3, generator=generator)
        assert noise.is_cpu
        return noise.tolist(), [int(i) for i in DataLoader(range(20), shuffle=True, generator=generator)]

    assert drawn(1) == drawn(1)
    assert all(a != b for a, b in zip(drawn(1), drawn(2), strict=True))


def test_another_devices_state_is_refused():
    with pytest.raises(RuntimeError, match="another device's"):
        torch.tutti.set_rng_state(torch.get_rng_state())


@pytest.mark.parametrize(("samples", "replacement"), [(1, False), (1, True), (2, False), (5, True)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_multinomial_follows_its_weights_on_any_pool(samples, replacement, dtype):
    def draw():
        torch.manual_seed(0)
        weights = torch.tensor([0, 1, 3, 0, 4, 0], dtype=dtype).repeat(20000, 1)
        return torch.multinomial(weights.to("tutti"), samples, replacement).cpu()

    drawn = draw()
    assert tutti.stats()["unsplit_ops"] == {}
    assert drawn.shape == (20000, samples)
    assert set(drawn.unique().tolist()) == {1, 2, 4}
    shares = drawn[:, -1 if replacement else 0].bincount(minlength=6) / len(drawn)
    torch.testing.assert_close(shares, torch.tensor([0, 1, 3, 0, 4, 0]) / 8, atol=0.015, rtol=0)
    assert replacement or samples == 1 or (drawn[:, 0] != drawn[:, 1]).all()
    tutti.configure(devices="1xcpu")
    assert torch.equal(draw(), drawn)


@pytest.mark.parametrize(
    ("weights", "samples", "message"),
    [
        ([1, -1], 1, "element < 0"),
        ([1, torch.nan], 1, "element < 0"),
        ([1, torch.inf], 2, "element < 0"),
        ([[1, 1], [0, 0]], 1, "sum of probabilities <= 0"),
        ([1, 1], 3, "without replacement"),
    ],
)
def test_multinomial_refuses_what_the_cpu_refuses(weights, samples, message):
    for device in ("cpu", "tutti"):
        with pytest.raises(RuntimeError, match=message):
            torch.multinomial(torch.tensor(weights).float().to(device), samples).cpu()
