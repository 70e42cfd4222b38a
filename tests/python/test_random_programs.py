"""Seeded random programs of ops, views, in-place writes, reads and dropped handles.

Each instruction is applied to a CPU tensor and to its twin on tutti. The values are small integers held in float64,
so that every order of summation gives the same result and the comparison can be exact.
"""

import random

import pytest
import torch

import parity
import tutti

BATCHES = 10
LARGEST = 1e6


def dim_of(rng, x):
    return rng.randrange(x.dim())


def shape_like(rng, count):
    shape = []
    while count > 1 and len(shape) < 3:
        shape.append(rng.choice([size for size in range(1, count + 1) if count % size == 0]))
        count //= shape[-1]
    return [*shape, count]


def sliced(rng, x):
    index = []
    for size in x.shape:
        start = rng.randrange(size)
        index.append(
            rng.choice([slice(None), slice(None), start, slice(start, rng.randint(start, size) + 1, rng.randint(1, 3))])
        )
    return x[tuple(index)]


def strided(rng, x):
    sizes = [rng.randint(1, 3) for _ in range(rng.randint(1, 3))]
    return x.as_strided(sizes, [rng.randint(0, 5) for _ in sizes], rng.randint(0, 3))


def fitted(y, x):
    """Fresh memory with `x`'s shape, made from `y`."""
    return y.flatten().repeat(x.numel() // y.numel() + 1)[: x.numel()].view(x.shape)


def matrix(x):
    return x.reshape(x.shape[0], -1)


VIEWS = [
    sliced,
    sliced,
    strided,
    lambda rng, x: x.permute(rng.sample(range(x.dim()), x.dim())),
    lambda rng, x: x.view(shape_like(rng, x.numel())),
    lambda rng, x: x.unsqueeze(rng.randint(0, x.dim())),
    lambda rng, x: x.unsqueeze(0).expand(rng.randint(1, 3), *x.shape),
    lambda rng, x: x.diagonal(rng.randint(-1, 1)),
    lambda rng, x: x.unfold(dim_of(rng, x), 2, rng.randint(1, 3)),
    lambda rng, x: rng.choice(x.chunk(rng.randint(2, 3), dim_of(rng, x))),
    lambda rng, x: torch.view_as_real(torch.view_as_complex(x)),
    lambda rng, x: x.view(torch.int64).view(torch.float64),
    lambda rng, x: x.data,
]

OPS = [
    lambda rng, x, y: x + y,
    lambda rng, x, y: x - fitted(y, x),
    lambda rng, x, y: x * fitted(y, x).sign() + rng.randint(-2, 2),
    lambda rng, x, y: torch.where(x > fitted(y, x), x, -x),
    lambda rng, x, y: x - x.sum(dim_of(rng, x), keepdim=True),
    lambda rng, x, y: x.sum(dim_of(rng, x)),
    lambda rng, x, y: x.sum() + y,
    lambda rng, x, y: x.amax(dim_of(rng, x)),
    lambda rng, x, y: x.cumsum(dim_of(rng, x)),
    lambda rng, x, y: x.sort(dim_of(rng, x)).values,
    # The stock kernel reads out of bounds along a dimension of stride 0.
    lambda rng, x, y: x.contiguous().median(dim_of(rng, x)).values,
    lambda rng, x, y: x.relu(),
    lambda rng, x, y: x.clone(),
    lambda rng, x, y: x.contiguous(),
    lambda rng, x, y: x.reshape(shape_like(rng, x.numel())),
    lambda rng, x, y: x.to(torch.int64).double(),
    lambda rng, x, y: x.flip(dim_of(rng, x)),
    lambda rng, x, y: x[x > 0],
    lambda rng, x, y: x[[rng.randrange(len(x)) for _ in range(3)]],
    lambda rng, x, y: torch.cat([x, fitted(y, x)], dim_of(rng, x)),
    lambda rng, x, y: torch.stack([x, x], rng.randint(0, x.dim())),
    lambda rng, x, y: matrix(x).T @ matrix(fitted(y, x)).sign(),
    lambda rng, x, y: matrix(x) @ matrix(x).T.sign(),
    lambda rng, x, y: torch.full_like(x, rng.randint(-3, 3)),
]

WRITES = [
    lambda rng, x, y: x.add_(fitted(y, x), alpha=rng.randint(-2, 2)),
    lambda rng, x, y: x.mul_(rng.randint(-2, 2)).add_(1),
    lambda rng, x, y: x.sub_(x.sum(0)),
    lambda rng, x, y: x.add_(x),
    lambda rng, x, y: x.copy_(y.clone()),
    lambda rng, x, y: x.copy_(fitted(y, x)),
    lambda rng, x, y: x.copy_(torch.arange(x.numel()).view(x.shape)),
    lambda rng, x, y: x.fill_(rng.randint(-3, 3)),
    lambda rng, x, y: x.clamp_(-2, 2),
    lambda rng, x, y: x.cumsum_(dim_of(rng, x)),
    lambda rng, x, y: x.masked_fill_(fitted(y, x) > 0, 2),
    lambda rng, x, y: torch.maximum(fitted(y, x), x, out=x),
    lambda rng, x, y: x.transpose_(0, -1),
]


def repeats_elements(x):
    """The result of writing to such a view depends on the order of the writes."""
    positions = torch.arange(x.untyped_storage().nbytes() // x.element_size())
    return positions.as_strided(x.shape, x.stride(), x.storage_offset()).unique().numel() < x.numel()


def assert_twins(pair):
    torch.testing.assert_close(pair[1].cpu(), pair[0], rtol=0, atol=0)


def apply(function, seed, *pairs):
    """The pair of results, or None if the CPU refuses the instruction."""
    try:
        expected = function(random.Random(seed), *(pair[0] for pair in pairs))
    except (RuntimeError, IndexError, TypeError, ValueError):
        return None
    return expected, function(random.Random(seed), *(pair[1] for pair in pairs))


def run_program(seed):
    rng = random.Random(seed)
    generator = torch.Generator().manual_seed(seed)
    live = []
    for _ in range(rng.randint(10, 60)):
        kind = rng.choices(["new", "view", "op", "write", "read", "drop", "sync"], [2, 5, 6, 5, 1, 3, 0.5])[0]
        result = None
        if kind == "new" or not live:
            shape = [rng.choice([1, 2, 3, 4, 6, 7]) for _ in range(rng.randint(1, 3))]
            x = torch.randint(-3, 4, shape, generator=generator).double()
            result = x, x.to("tutti")
        elif kind == "view":
            result = apply(rng.choice(VIEWS), rng.random(), rng.choice(live))
        elif kind == "op":
            result = apply(rng.choice(OPS), rng.random(), rng.choice(live), rng.choice(live))
        elif kind == "write":
            target = rng.choice(live)
            if not repeats_elements(target[0]):
                apply(rng.choice(WRITES), rng.random(), target, rng.choice(live))
            del target
        elif kind == "read":
            assert_twins(rng.choice(live))
        elif kind == "drop":
            live.pop(rng.randrange(len(live)))
        else:
            tutti.synchronize()
        if result is not None and 0 < result[0].numel() <= 1000 and result[0].dim() <= 5:
            assert result[1].shape == result[0].shape
            assert all(
                a == b
                for a, b, size in zip(result[0].stride(), result[1].stride(), result[0].shape, strict=True)
                if size > 1
            )
            live.append(result)
        if any(pair[0].abs().max() > LARGEST for pair in live):
            break
    if rng.random() < 0.5:
        tutti.synchronize()
    for pair in live:
        assert_twins(pair)


@pytest.mark.own_pool
@pytest.mark.parametrize("mesh", parity.MESHES)
def test_random_programs_match_the_cpu_on_a_mesh(mesh, request):
    parity.use_mesh(mesh)
    for seed in range(request.config.getoption("--programs") // 5):
        try:
            run_program(seed)
        except Exception as error:
            raise AssertionError(f"program {seed}: {error}") from error


@pytest.mark.parametrize("batch", range(BATCHES))
def test_random_programs_match_the_cpu(batch, request):
    for seed in range(batch, request.config.getoption("--programs"), BATCHES):
        if parity.Pool() == parity.POOL:
            tutti.configure(devices=parity.devices(1 + seed // BATCHES % 4))
        try:
            run_program(seed)
        except Exception as error:
            raise AssertionError(f"program {seed}: {error}") from error
