"""Trainers that are set up for one GPU train on the whole pool under `tutti run`, with the CPU's numbers.

Each script trains for an epoch, resumes from its checkpoint for a second, and evaluates.
"""

import os
import subprocess
import sys

import pytest
import torch

PRELUDE = """
import sys
import torch

on_gpu, precision, folder = sys.argv[1] == "gpu", sys.argv[2], sys.argv[3]
torch.set_default_dtype(torch.float64 if precision == "64" else torch.float32)
torch.manual_seed(0)

def finish(model, losses):
    stats = sys.modules["tutti"].stats() if on_gpu else None
    torch.save((torch.tensor(losses), dict(model.state_dict()), stats), f"{folder}/result.pt")
"""

LIGHTNING = """
import lightning
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

losses = []

class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 32, bias=False), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 4))

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True)
        losses.append(loss.item())
        return loss

    def validation_step(self, batch):
        self.log("validation", nn.functional.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

def trainer(epochs):
    # Lightning would start a process for each GPU: of those that the first names, and of all that the second sees.
    return lightning.Trainer(
        accelerator="gpu" if on_gpu else "cpu", max_epochs=epochs,
        **({"devices": 4, "strategy": "ddp", "sync_batchnorm": True} if on_gpu and epochs == 1 else {}),
        precision=precision if on_gpu or precision == "64" else "32", gradient_clip_val=1.0, default_root_dir=folder,
    )

loader = DataLoader(TensorDataset(torch.randn(96, 16), torch.randint(4, (96,))), batch_size=24)
first, second, model = trainer(1), trainer(2), Classifier()
first.fit(Classifier(), loader, loader)
second.fit(model, loader, loader, ckpt_path=first.checkpoint_callback.best_model_path)
finish(model, [*losses, second.validate(model, loader)[0]["validation"]])
"""

HUGGING_FACE = """
import transformers

sizes = {"n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
config = transformers.GPT2Config(vocab_size=100, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, **sizes)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(100, (48, 16))]

def trainer(epochs):
    arguments = transformers.TrainingArguments(
        folder, use_cpu=not on_gpu, num_train_epochs=epochs, per_device_train_batch_size=8, logging_steps=1,
        gradient_accumulation_steps=2, learning_rate=1e-2, lr_scheduler_type="constant", adam_epsilon=1e-4,
        fp16=on_gpu and precision == "16-mixed", bf16=on_gpu and precision == "bf16-mixed",
    )
    return transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=rows, eval_dataset=rows)

trainer(1).train()
second = trainer(2)
second.train(resume_from_checkpoint=True)
losses = [entry["loss"] for entry in second.state.log_history if "loss" in entry]
finish(second.model, [*losses, second.evaluate()["eval_loss"]])
"""


def train(script, folder, device, precision):
    folder.mkdir()
    (folder / "train.py").write_text(PRELUDE + script)
    launcher = ["-m", "tutti", "run"] if device == "gpu" else []
    command = [sys.executable, *launcher, folder / "train.py", device, precision, folder]
    variables = os.environ | {"TUTTI_DEVICES": "4xcpu", "TUTTI_STRATEGY": "data", "HF_HUB_OFFLINE": "1"}
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0, result.stderr
    return torch.load(folder / "result.pt", map_location="cpu")


# Mixed precision is held against the CPU's float32. Both libraries round some of their losses to float32.
@pytest.mark.parametrize(("precision", "tolerance"), [("64", 1e-6), ("16-mixed", 2e-3), ("bf16-mixed", 2e-2)])
@pytest.mark.parametrize("script", [LIGHTNING, HUGGING_FACE], ids=["lightning", "hugging_face"])
def test_a_trainer_matches_the_cpu_and_uses_the_pool(script, precision, tolerance, tmp_path):
    *actual, stats = train(script, tmp_path / "gpu", "gpu", precision)
    *expected, _ = train(script, tmp_path / "cpu", "cpu", precision)
    errors = [float((actual[1][name] - tensor).abs().max()) for name, tensor in expected[1].items()]
    print(f"losses differ by {(actual[0] - expected[0]).abs().max():.1e}, weights by {max(errors):.1e}")
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    assert precision == "64" or max(errors) > 1e-5, "autocast had no effect"

    flops = [device["flops"] for device in stats["devices"]]
    print(f"shares: {[round(each / sum(flops), 2) for each in flops]}; without a rule: {stats['unsplit_ops']}")
    assert min(flops) >= 0.15 * sum(flops)
