"""Every operator of PyTorch's OpInfo database against the CPU, forward and gradient.

By default each operator gets a few samples of one dtype. `make test-ops` runs all samples of several dtypes.
"""

import itertools
import re
import warnings
from functools import partial

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

DTYPES = [torch.float64, torch.float32, torch.int64, torch.complex128, torch.bool, torch.bfloat16]
QUICK_SAMPLES = 2

# Relative to the largest element, since sums in another order cancel differently.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.bfloat16: 4e-2, torch.float16: 5e-3}

# Their values are random or unspecified, so only shapes and dtypes are compared.
UNSPECIFIED = re.compile(
    r"(new_)?empty.*|rand.*|bernoulli|multinomial|normal.*|uniform|cauchy|exponential|geometric|log_normal"
    r"|nn\.functional\.(.*dropout.*|rrelu|fractional_max_pool\dd)|(svd|pca)_lowrank"
)


def copy_to(device, value):
    """A strided tensor keeps its strides and the rest of its storage, which some samples read."""
    if isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu"):
        return device
    if not isinstance(value, torch.Tensor):
        return value
    data = value.detach()
    if data.layout != torch.strided or data.is_conj() or data.is_neg():
        copy = data.to(device, copy=True)
    else:
        count = data.untyped_storage().nbytes() // data.element_size()
        storage = data.as_strided((count,), (1,), 0).to(device, copy=True)
        copy = storage.as_strided(data.shape, data.stride(), data.storage_offset())
    return copy.detach().requires_grad_(value.requires_grad)


def arguments_on(device, op, sample):
    given = (sample.input, sample.args, sample.kwargs)
    first, args, kwargs = tree_map(partial(copy_to, device), given, is_leaf=lambda value: isinstance(value, torch.Size))
    if op.name == "tensor_split":  # as on CUDA, the indices must be on the CPU
        args = (sample.args[0], *args[1:])
    return first, args, kwargs


def evaluate(op, arguments):
    """The results, then the gradients of a fixed random projection of them."""
    sample, args, kwargs = arguments
    torch.manual_seed(0)
    results = tree_leaves(op(sample, *args, **kwargs))
    inputs = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    outputs = [leaf for leaf in results if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    outputs = [output if output.layout == torch.strided else output.to_dense() for output in outputs]
    if inputs and outputs:
        generator = torch.Generator().manual_seed(0)
        weights = [torch.randn(o.shape, dtype=o.dtype, generator=generator).to(o.device) for o in outputs]
        results += torch.autograd.grad(outputs, inputs, weights, allow_unused=True)
    return [result.detach() if isinstance(result, torch.Tensor) else result for result in results]


def assert_same(actual, expected, dtype, compare_values):
    assert type(actual) is type(expected)
    if not isinstance(expected, torch.Tensor):
        assert actual == (pytest.approx(expected, nan_ok=True) if isinstance(expected, float) else expected)
        return
    assert (actual.shape, actual.dtype, actual.layout) == (expected.shape, expected.dtype, expected.layout)
    if not compare_values:
        actual.cpu()
        return
    actual, expected = actual.cpu().to_dense(), expected.to_dense()
    tolerance = 0
    if expected.is_floating_point() or expected.is_complex():
        tolerance = max(TOLERANCES.get(each.to_real(), 0) for each in (expected.dtype, dtype))
        expected, actual = (
            tensor.to(torch.complex128 if tensor.is_complex() else torch.float64) for tensor in (expected, actual)
        )
    finite = expected[expected.isfinite()]
    scale = max(finite.abs().max().item(), 1) if tolerance and finite.numel() else 0
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def saves_statistics(op, sample):
    """Those are float32 on tutti, as on CUDA."""
    return op.name == "native_layer_norm" or sample.args[4]


def check(op, dtype, limit):
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu") and dtype != torch.bfloat16
    differentiable = differentiable and (dtype.is_floating_point or dtype.is_complex)
    # Autograd refuses a loss that depends on the phase of complex singular vectors, as a random projection does.
    differentiable = differentiable and not (dtype.is_complex and op.name.endswith("_lowrank"))
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=differentiable))
    compared = 0
    # From the end, since the first samples are often scalars or empty.
    for sample in itertools.islice(reversed(samples), 0, None, max(1, len(samples) // limit) if limit else 1):
        try:
            expected = evaluate(op, arguments_on("cpu", op, sample))
        except (RuntimeError, ValueError):
            continue
        if op.name in ("native_layer_norm", "native_batch_norm") and dtype == torch.bfloat16:
            expected[1:3] = (each.float() if saves_statistics(op, sample) else each for each in expected[1:3])
        random = UNSPECIFIED.fullmatch(op.name) or sample.kwargs.get("dropout_p", 0) > 0
        random = random or (op.name.endswith("multi_head_attention_forward") and sample.args[9] > 0)
        # An op without a rule runs at once the first time and is recorded the second.
        for _ in range(2):
            actual = evaluate(op, arguments_on("tutti", op, sample))
            assert len(actual) == len(expected)
            for index, (one, other) in enumerate(zip(actual, expected, strict=True)):
                try:
                    assert_same(one, other, dtype, compare_values=not random)
                except AssertionError as error:
                    raise AssertionError(f"{dtype}, result {index} of {sample.summary()}: {error}") from None
        compared += 1
    assert compared > 0, f"the CPU ran none of the {len(samples)} samples of {dtype}"


# The jiterator compiles CUDA source, so the CPU has nothing to compare.
OPERATORS = [op for op in op_db if op.supported_dtypes("cpu") & set(DTYPES) and not op.name.startswith("jiterator")]


@pytest.mark.parametrize("op", OPERATORS, ids=lambda op: op.full_name)
def test_operator_agrees_with_the_cpu(op, request):
    everything = request.config.getoption("--all-samples")
    dtypes = [dtype for dtype in DTYPES if dtype in op.supported_dtypes("cpu")]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for dtype in dtypes if everything else dtypes[:1]:
            check(op, dtype, None if everything else QUICK_SAMPLES)
