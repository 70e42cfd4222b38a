"""Fine-tunes a Hugging Face language model on a text file with LoRA, and saves the adapters.

The script is written for one device. On "tutti", a model that is too large for one card is spread over all of them.
It needs `pip install transformers peft`.
"""

import argparse
from pathlib import Path

import peft
import torch
import transformers

import tutti

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("device", nargs="?", default="tutti", help="tutti (the default), cpu, ...")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
parser.add_argument("--text", type=Path, default=Path(__file__), help="UTF-8 text to learn; by default this script")
parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="of the frozen weights")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--length", type=int, default=128, help="tokens in each sample")
parser.add_argument("--output", type=Path, default=Path("adapters"), help="the folder to save them in")
args = parser.parse_args()
if min(args.steps, args.batch, args.length - 1) < 1:
    parser.error("--steps and --batch must be at least 1, and --length at least 2")

try:
    text = args.text.read_text(encoding="utf-8-sig")
except (OSError, UnicodeError) as error:
    parser.error(f"cannot read {args.text} as UTF-8 text: {error}")
tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
if len(tokens) < args.length:
    parser.error(f"{args.text} has only {len(tokens)} tokens. Use a longer text or a smaller --length.")
samples = tokens.unfold(0, args.length, 1)

torch.manual_seed(0)
base = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype))
model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear")).to(args.device)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)

for step in range(1, args.steps + 1):
    ids = samples[torch.randint(len(samples), (args.batch,))].to(args.device)
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step:3}  loss {loss.item():.4f}", flush=True)

model.save_pretrained(args.output)
print(f"wrote {args.output}")
if args.device == "tutti":
    print(tutti.explain())
