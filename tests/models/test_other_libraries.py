"""What other libraries do with a device, they do with tutti."""

import subprocess
import sys

import pytest
import safetensors.torch
import torch
import torchvision

import tutti

LOADING = """
import sys, torch, transformers

sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
stock = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes))
stock.save_pretrained(sys.argv[1])
ids = torch.tensor([[1, 2, 3]])
names = ["auto", "balanced", "balanced_low_0", "sequential", "cuda", "cuda:0", "tutti", 0, torch.device("cuda")]
for device_map in [*names, {"": 0}, {"": "cuda:0"}, {"model": 0, "lm_head": 1}]:
    model = transformers.LlamaForCausalLM.from_pretrained(sys.argv[1], device_map=device_map)
    assert {str(each.device) for each in model.parameters()} == {"tutti:0"}, device_map
    torch.testing.assert_close(model(ids.to("cuda")).logits.cpu(), stock(ids).logits)
"""


def test_every_device_map_puts_a_model_on_the_pool(tmp_path, monkeypatch):
    monkeypatch.setenv("TUTTI_DEVICES", "2xsim")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (tmp_path / "load.py").write_text(LOADING)
    command = [sys.executable, "-m", "tutti", "run", tmp_path / "load.py", tmp_path / "model"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0, result.stderr


def test_safetensors_loads_onto_tutti(tmp_path):
    x, path = torch.randn(4, 3), tmp_path / "x.safetensors"
    safetensors.torch.save_file({"x": x.to("tutti")}, path)
    with safetensors.safe_open(path, framework="pt", device="tutti") as file:
        assert isinstance(file, safetensors.safe_open)
        assert file.get_slice("x").get_shape() == [4, 3]
        read = [safetensors.torch.load_file(path, "tutti:0")["x"], file.get_tensor("x"), file.get_slice("x")[1:]]
    assert {each.device.type for each in read} == {"tutti"}
    torch.testing.assert_close([each.cpu() for each in read], [x, x, x[1:]], rtol=0, atol=0)
    assert safetensors.torch.load_file(path)["x"].device.type == "cpu"


@pytest.mark.parametrize("name", ["roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "nms", "deform_conv2d"])
def test_torchvisions_ops_follow_its_autocast_rules(name):
    def run(device):
        torch.manual_seed(0)
        features = torch.randn(1, 4, 8, 8).to(device, torch.bfloat16).requires_grad_()
        boxes = torch.tensor([[0.0, 0, 5, 5], [0, 1, 5, 5], [4, 4, 7, 7]]).to(device)
        arguments = {
            "nms": (boxes, features[0, 0, 0, :3], 0.5),
            "deform_conv2d": (features, torch.rand(1, 2, 8, 8).to(device), torch.randn(2, 4, 1, 1).to(device)),
        }.get(name, (features, [boxes], 2))
        op = getattr(torchvision.ops, name)
        if device == "cpu":
            # Its rule on CUDA, which on the CPU it has only for two of these.
            result = op(*(each.float() if torch.is_tensor(each) else each for each in arguments))
            result = result.bfloat16() if result.is_floating_point() else result
        else:
            with torch.autocast(device, torch.bfloat16):
                result = op(*arguments)
        gradients = torch.autograd.grad(result.sum(), features) if result.requires_grad else ()
        return [each.cpu() for each in (result, *gradients)]

    tutti.configure(devices="2xcpu")
    torch.testing.assert_close(run("tutti"), run("cpu"))
