"""Each family of rules, as a script reaches it: the CPU's values and gradients, with no op left whole."""

import pytest
import torch
import torch.nn.functional as F

import tutti
from parity import assert_matches_cpu, assert_shared

ROWS = (7, 6)
SIGNALS = (7, 4, 6)
IMAGES = (7, 4, 6, 6)
VOLUMES = (7, 2, 4, 4, 4)


def integers(x, limit, *shape):
    return torch.randint(limit, shape).to(x.device)


def like(x):
    return torch.rand(x.shape, dtype=x.dtype).to(x.device)


def assign(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def pool_and_unpool(x):
    return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)


def upsample(mode, **options):
    return lambda x: F.interpolate(x, scale_factor=1.5, mode=mode, **options)


def batch_norm_without_training(x, weight):
    return torch._native_batch_norm_legit_no_training(x, weight, None, like(weight), like(weight), 0.1, 1e-5)[0]


# A function, and the shapes of its arguments.
CASES = {
    "conv1d": (F.conv1d, SIGNALS, (5, 4, 3), (5,)),
    "depthwise": (lambda x, w, b: F.conv2d(x, w, b, 2, 1, groups=4), IMAGES, (8, 1, 3, 3), (8,)),
    "transposed": (lambda x, w, b: F.conv_transpose3d(x, w, b, 2), VOLUMES, (2, 3, 2, 2, 2), (3,)),
    "pool1d": (lambda x: F.max_pool1d(x, 2) + F.avg_pool1d(x, 2) + F.adaptive_max_pool1d(x, 3), SIGNALS),
    "pool2d": (lambda x: F.max_pool2d(x, 3, 2, 1) + F.avg_pool2d(x, 2) + F.adaptive_avg_pool2d(x, 3), IMAGES),
    "pool3d": (lambda x: F.max_pool3d(x, 2) + F.avg_pool3d(x, 2) + F.adaptive_avg_pool3d(x, 2), VOLUMES),
    "global_pool": (lambda x: F.adaptive_avg_pool2d(x.contiguous(memory_format=torch.channels_last), 1), IMAGES),
    "unpool": (pool_and_unpool, IMAGES),
    "nearest": (upsample("nearest"), IMAGES),
    "nearest_exact": (upsample("nearest-exact"), VOLUMES),
    "linear": (upsample("linear"), SIGNALS),
    "bilinear": (upsample("bilinear", align_corners=True), IMAGES),
    "bicubic": (upsample("bicubic", antialias=True), IMAGES),
    "trilinear": (upsample("trilinear"), VOLUMES),
    "grid_sample": (
        lambda x, t: F.grid_sample(x, F.affine_grid(t, IMAGES, True), align_corners=True),
        IMAGES,
        (7, 2, 3),
    ),
    "pad": (lambda x: [F.pad(x, (1, 2, 0, 1), m) for m in ("constant", "reflect", "replicate", "circular")], IMAGES),
    "shuffle": (lambda x: [F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), F.channel_shuffle(x, 2)], IMAGES),
    "fold": (lambda x: F.fold(F.unfold(x, 3), (6, 6), 3), IMAGES),
    "rearrange": (lambda x: [x.flip(1), x.roll(2, -1), x.tril(), x.triu(1), x.repeat(1, 2, 3)], SIGNALS),
    "join": (lambda x, y: [torch.cat([x, y], 1), torch.stack([x, y], -1)], ROWS, ROWS),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), IMAGES, (4,), (4,)),
    "instance_norm": (lambda x, w, b: F.instance_norm(x, weight=w, bias=b), IMAGES, (4,), (4,)),
    "frozen_batch_norm": (batch_norm_without_training, IMAGES, (4,)),
    "rms_norm": (lambda x, w: F.rms_norm(x, (6,), w), SIGNALS, (6,)),
    "weight_norm": (torch._weight_norm, SIGNALS, (7, 1, 1)),
    "activations": (lambda x: [F.glu(x), F.silu(x), F.mish(x), F.celu(x), F.logsigmoid(x), 1 - x], ROWS),
    "embedding": (lambda w: F.embedding(integers(w, 7, 9, 3), w, padding_idx=1), ROWS),
    "index": (lambda x: [x[integers(x, 7, 9)], x[:, integers(x, 4, 3, 1), integers(x, 6, 2)]], SIGNALS),
    "assign": (lambda x, y: [assign(x, x > 0, 2.0), assign(x, (slice(None), [4, 1]), y)], ROWS, (7, 2)),
    "index_select": (lambda x: x.index_select(1, integers(x, 6, 9)), ROWS),
    "index_add": (lambda x, y: x.clone().index_add_(0, integers(x, 7, 9), y), ROWS, (9, 6)),
    "gather": (lambda x: x.gather(1, integers(x, 6, 7, 3)), ROWS),
    "scatter": (lambda x, y: [x.scatter(1, y.argsort(), y), x.scatter_add(1, integers(x, 6, 7, 3), y)], ROWS, (7, 3)),
    "extremes": (lambda x: [x.amax(0), x.amin(1), x.max(), x.min(1).values, x.argmax(1)], ROWS),
    "logical": (lambda x: [x * (x > 1).any(0), x * (x > -1).all(1, True), x.count_nonzero()], ROWS),
    "moments": (lambda x: [x.var(), x.std(0), *torch.var_mean(x, 1, correction=0)], ROWS),
    "sums": (lambda x: [x.logsumexp(0), x.nansum(0), x.cumsum(1), x.logcumsumexp(1), x.norm(), x.norm(1, 0)], ROWS),
    "sort": (lambda x: [x.sort().values, x.topk(2).values, x.median(1).values], ROWS),
    "vectors": (lambda a, x, y: [a @ x, torch.addmv(y, a, x), y @ y, torch.addr(a, y, x)], ROWS, (6,), (7,)),
    "addbmm": (torch.addbmm, (5,), SIGNALS, (7, 6, 5)),
    "cdist": (lambda x, y: [torch.cdist(x, y), torch.cdist(x, y, 1)], ROWS, (5, 6)),
    "regression": (lambda x, y: [f(x, y) for f in (F.l1_loss, F.smooth_l1_loss, F.huber_loss)], ROWS, ROWS),
    "bce": (lambda x: F.binary_cross_entropy(x.sigmoid(), like(x), like(x[0])), ROWS),
    "bce_with_logits": (lambda x: F.binary_cross_entropy_with_logits(x, like(x), pos_weight=like(x[0])), ROWS),
    "kl_div": (lambda x: F.kl_div(x.log_softmax(1), like(x), reduction="batchmean"), ROWS),
    "soft_margin": (lambda x: F.soft_margin_loss(x, like(x)), ROWS),
    "multi_margin": (lambda x: F.multi_margin_loss(x, integers(x, 6, 7)), ROWS),
    "multilabel_margin": (lambda x: F.multilabel_margin_loss(x, integers(x, 6, 7, 6) - 1), ROWS),
    "segmentation": (lambda x: F.cross_entropy(x, integers(x, 4, 7, 6, 6), label_smoothing=0.1), IMAGES),
    "triplet": (F.triplet_margin_loss, ROWS, ROWS, ROWS),
}


def values_and_gradients(device, function, *shapes, dtype=torch.float64, scale=1):
    inputs = [torch.randn(shape, dtype=dtype).to(device).requires_grad_() for shape in shapes]
    results = function(*inputs)
    results = results if isinstance(results, list) else [results]
    # The inputs count as parameters, and a graph with both passes would rather not shard them as a batch.
    tutti.synchronize()
    differentiable = [result for result in results if result.requires_grad]
    return results, torch.autograd.grad(differentiable, inputs, [like(result) * scale for result in differentiable])


@pytest.mark.parametrize("name", CASES)
def test_splits_and_matches_the_cpu(name):
    assert_matches_cpu(lambda device: values_and_gradients(device, *CASES[name]))
    assert tutti.stats()["unsplit_ops"] == {}
    assert_shared(0.1)


def test_a_scaled_half_precision_mean_has_finite_gradients():
    def program(device):
        return values_and_gradients(device, F.mse_loss, (64, 8), (64, 8), dtype=torch.float16, scale=60000)

    assert_matches_cpu(program, rtol=4e-3, atol=1e-3)


def test_half_precision_partial_sums_may_exceed_its_range():
    x = torch.tensor([6e4, 6e4, -6e4, -6e4, 1, 2], dtype=torch.float16)
    assert_matches_cpu(lambda device: [f(x.to(device)) for f in (torch.sum, torch.nansum, torch.mean)])


def test_half_precision_batch_norm_sums_gradients_in_float():
    def program(device):
        def normalise(x):
            return F.batch_norm(x, None, None, training=True)

        return values_and_gradients(device, normalise, (96, 2), dtype=torch.float16, scale=4000)[1]

    assert_matches_cpu(program, rtol=1e-2, atol=8)


def test_a_deviation_survives_huge_values_and_distant_means():
    x = torch.stack([torch.randn(12) * 1e25, torch.randn(12) + 1e6], 1)
    assert_matches_cpu(lambda device: x.to(device).std(0))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x.gather(1, integers(x, 6, 8, 3)),
        lambda x: x.index_add(0, integers(x, 7, 3), x),
        lambda x: F.glu(x, 0),
        lambda x: x.topk(9),
        lambda x: F.multi_margin_loss(x, integers(x, 6, 5)),
    ],
)
def test_a_wrong_size_raises_at_the_call(mistake):
    with pytest.raises(RuntimeError) as stock:
        mistake(torch.ones(ROWS))
    with pytest.raises(RuntimeError) as ours:
        mistake(torch.ones(ROWS).to("tutti"))
    assert str(ours.value) == str(stock.value)


@pytest.mark.parametrize("scales", [{}, {"alpha": 2}, {"beta": 0.5}])
@pytest.mark.parametrize("bias_shape", [(70,), (1, 70), (200, 70), ()])
def test_products_large_enough_for_a_device_s_own_kernel(scales, bias_shape):
    def program(device):
        operands = [torch.randint(-4, 5, shape).float() for shape in (bias_shape, (200, 90), (70, 90))]
        bias, x, weight = (operand.to(device).requires_grad_() for operand in operands)
        y = torch.addmm(bias, x, weight.T, **scales)
        return y, torch.autograd.grad(y, [bias, x, weight], y.detach().sign())

    assert_matches_cpu(program, rtol=0, atol=0)
