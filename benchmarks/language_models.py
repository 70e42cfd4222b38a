"""Fine-tuning and generation with Hugging Face's libraries, whose shapes keep changing, beside stock PyTorch.

Each job runs in a process of its own: under `tutti run` as if it had a GPU, or on the CPU.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import datasets
import peft
import psutil
import torch
import transformers
import trl

from bench import positive
from machine import describe_machine
from report import markdown
from workloads import descend

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Figures = dict[str, Any]


def counts() -> Figures:
    """Since the last call."""
    if (tutti := sys.modules.get("tutti")) is None:
        return {}
    stats = tutti.stats()
    tutti.reset_stats()
    return {"plans": stats["plans_built"], "searches": stats["strategies_searched"]}


def thin_llama(device: str) -> Callable[[int, int], float]:
    """30 layers of almost no width, whose time is the host's. The function trains on a shape and gives its CPU time."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 30, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(batch: int, length: int) -> float:
        start = time.process_time()
        tokens = torch.randint(256, (batch, length)).to(device)
        descend(model(tokens, labels=tokens).loss, optimizer).item()
        return time.process_time() - start

    return step


def lengths(device: str) -> Figures:
    """Each unseen length is followed at once by itself, which is then as known as a length can be."""
    step = thin_llama(device)
    for length in (32, 32, 32, 33, 34):
        step(8, length)
    return {"ratio": median(step(8, length) / step(8, length) for length in range(35, 64))}


def shapes(device: str) -> Figures:
    step, resident = thin_llama(device), []
    drawn = random.Random(0).sample([(batch, length) for batch in range(2, 12) for length in range(8, 108)], 1000)
    for index, shape in enumerate(drawn, start=1):
        step(*shape)
        if index % 250 == 0:
            resident.append(psutil.Process().memory_info().rss >> 20)
    return counts() | {"resident": resident}


def pretrained() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def fine_tune(device: str, with_trl: bool) -> Figures:
    """40 steps, from the start of `train()` and so with all the planning, on 4 texts of changing length each."""
    tokenizer, draw = transformers.AutoTokenizer.from_pretrained(MODEL), random.Random(0)
    texts = [" ".join(f"{n} and {n + 1} make {2 * n + 1}." for n in range(draw.randint(2, 9))) for _ in range(160)]
    rows = datasets.Dataset.from_dict({"text": texts})
    model = peft.get_peft_model(pretrained(), peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
    options = {"use_cpu": device == "cpu", "per_device_train_batch_size": 4, "num_train_epochs": 1, "logging_steps": 1}
    options |= {"learning_rate": 2e-4, "save_strategy": "no", "disable_tqdm": True, "report_to": "none", "bf16": False}
    with tempfile.TemporaryDirectory() as folder:
        if with_trl:
            trainer = trl.SFTTrainer(model, trl.SFTConfig(folder, **options), train_dataset=rows)
        else:
            tokens = rows.map(lambda row: tokenizer(row["text"]), remove_columns="text")
            collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
            trainer = transformers.Trainer(model, transformers.TrainingArguments(folder, **options), collator, tokens)
        start = time.perf_counter()
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return {"seconds": time.perf_counter() - start, "values": losses} | counts()


def generate(device: str) -> Figures:
    """300 tokens, as the first thing that the process does."""
    model, tokenizer = pretrained().to(device), transformers.AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer("A short history of the bicycle.", return_tensors="pt").to(device)
    start = time.perf_counter()
    tokens = model.generate(**prompt, max_new_tokens=300, min_new_tokens=300, do_sample=False)[0].tolist()
    return {"seconds": time.perf_counter() - start, "values": tokens} | counts()


BESIDE_STOCK: dict[str, Callable[[str], Figures]] = {
    "trainer": lambda device: fine_tune(device, with_trl=False),
    "trl": lambda device: fine_tune(device, with_trl=True),
    "generate": generate,
}
JOBS = {"lengths": lengths, "shapes": shapes} | BESIDE_STOCK


def in_new_process(job: str, device: str) -> Figures:
    launcher = ["-m", "tutti", "run"] if device == "cuda" else []
    command = [sys.executable, *launcher, __file__, job, "--on", device]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise SystemExit(result.stderr)
    figures: Figures = json.loads(result.stdout.splitlines()[-1])
    return figures


def compare(job: str, rounds: int) -> list[str]:
    turns = [(in_new_process(job, "cpu"), in_new_process(job, "cuda")) for _ in range(rounds)]
    stock, ours = (median(each["seconds"] for each in side) for side in zip(*turns, strict=True))
    expected, found = turns[-1]
    error = max(abs(a - b) for a, b in zip(expected["values"], found["values"], strict=True))
    return [job, f"{stock:.1f}", f"{ours:.1f}", f"{ours / stock:.2f}", str(found["plans"]), f"{error:.1g}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"some of {', '.join(JOBS)}")
    parser.add_argument("--rounds", type=positive, default=1)
    parser.add_argument("--on", choices=["cpu", "cuda"], help="run one job in this process, and print its figures")
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(JOBS):
        parser.error(f"there is no job {', '.join(sorted(unknown))}")
    if args.on:
        torch.manual_seed(0)
        print(json.dumps(JOBS[args.jobs[0]](args.on)))
        return
    jobs = args.jobs or list(JOBS)
    print(f"On {describe_machine()}, with TUTTI_DEVICES={os.environ.get('TUTTI_DEVICES', 'auto')}\n", flush=True)
    if "lengths" in jobs:
        print(f"An unseen length takes {in_new_process('lengths', 'cuda')['ratio']:.2f} of a known one's host time.\n")
    if "shapes" in jobs:
        line = "1,000 shapes take {plans} plans and {searches} searches. MiB resident after each 250: {resident}\n"
        print(line.format(**in_new_process("shapes", "cuda")), flush=True)
    if rows := [compare(job, args.rounds) for job in jobs if job in BESIDE_STOCK]:
        print(markdown([["job", "stock, s", "tutti, s", "tutti / stock", "plans", "largest difference"], *rows]))


if __name__ == "__main__":
    main()
