"""Nested tensors, and the eval-mode fast paths of the transformer modules, one of which makes them."""

import pytest
import torch
from torch import nn

import tutti
from parity import assert_matches_cpu, assert_shared

pytestmark = [
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors"),
    pytest.mark.usefixtures("float64"),
]


def padding(device, lengths=(5, 1, 3, 4, 2, 4)):
    return (torch.arange(6) >= torch.tensor(lengths)[:, None]).to(device)


def causal(device):
    return torch.ones(6, 6, dtype=torch.bool).triu(1).to(device)


def layer(**options):
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options)


def assert_split_by_batch():
    assert tutti.stats()["unsplit_ops"] == {}
    assert_shared(0.2)


MASKS = {
    "none": lambda device: (None, None),
    "padding": lambda device: (None, padding(device)),
    "causal": lambda device: (causal(device), None),
    "both": lambda device: (causal(device), padding(device)),
    "gaps": lambda device: (None, padding(device).roll(2, 1)),
}


@pytest.mark.parametrize("masks", MASKS)
@torch.no_grad()
def test_encoder(masks):
    def program(device):
        encoder = nn.TransformerEncoder(layer(), 2).eval().to(device)
        return encoder(torch.randn(6, 6, 8).to(device), *MASKS[masks](device))

    assert_matches_cpu(program)
    assert_split_by_batch()


@torch.inference_mode()
def test_encoder_with_an_empty_sequence_and_nan_in_the_padding():
    def program(device):
        encoder = nn.TransformerEncoder(layer(), 2, norm=nn.LayerNorm(8)).eval().to(device)
        mask = padding(device, (6, 0, 3))
        source = torch.randn(3, 6, 8).to(device).masked_fill(mask[..., None], torch.nan)
        return encoder(source, src_key_padding_mask=mask)

    assert_matches_cpu(program)


@torch.no_grad()
def test_a_hook_makes_a_layer_run_op_by_op_on_the_nested_tensor():
    def program(device):
        encoder = nn.TransformerEncoder(layer(), 3).eval().to(device)
        seen = []
        encoder.layers[1].register_forward_hook(lambda module, args, output: seen.extend(output.unbind()))
        return encoder(torch.randn(6, 6, 8).to(device), src_key_padding_mask=padding(device)), seen

    assert_matches_cpu(program)


@pytest.mark.parametrize("masks", MASKS)
@torch.no_grad()
def test_layer(masks):
    def program(device):
        module = layer(norm_first=True, activation="gelu").eval().to(device)
        return module(torch.randn(6, 6, 8).to(device), *MASKS[masks](device))

    assert_matches_cpu(program)
    assert_split_by_batch()


@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize("options", [{}, {"need_weights": False}, {"average_attn_weights": False}], ids=str)
@torch.no_grad()
def test_attention(masks, options):
    def program(device):
        module = nn.MultiheadAttention(8, 2, batch_first=True).eval()
        module.in_proj_bias.normal_()
        x = torch.randn(6, 6, 8).to(device)
        mask, key_padding = MASKS[masks](device)
        return module.to(device)(x, x, x, attn_mask=mask, key_padding_mask=key_padding, **options)

    assert_matches_cpu(program)
    assert_split_by_batch()


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_tensors(layout):
    def program(device):
        linear = nn.Linear(4, 3).to(device)
        nested = torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)], layout=layout).to(device)
        result = linear(nested.mul_(2)).relu()
        assert result.device.type == device
        padded = result.to_padded_tensor(0)
        padded.square().sum().backward()
        return padded, result.detach().cpu().unbind(), linear.weight.grad

    assert_matches_cpu(program)
