"""Runs the five examples, or their mistaken CUDA forms, and gathers what they have made.

As a script, under `tutti run`, it saves the outcomes of all the mistaken forms: situations.py KIND FILE
One process serves the five, since starting one takes longer than any of them.
"""

import contextlib
import io
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch

import tutti

EXAMPLES = Path(__file__).parents[2] / "examples"
STEPS = 4
# The pool's size and strategy, and the option that makes it quick. With `auto`, it is the pins that share the work.
SITUATIONS = {
    "encoder_decoder": (2, "auto", []),
    "two_models": (2, "auto", []),
    "streaming": (4, "data", ["--hidden", 16]),
    "shared_layer": (4, "data", []),
    "conv_autoencoder": (4, "data", ["--width", 2]),
}


def run(script, *arguments):
    with (
        mock.patch("sys.argv", [str(script), *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        model = runpy.run_path(str(script), run_name="__main__")["model"]
    return {
        "output": output.getvalue(),
        "losses": [float(loss) for loss in re.findall(r"loss (\S+)", output.getvalue())],
        "parameters": [parameter.detach().cpu() for parameter in model.parameters()],
        "buffers": [buffer.cpu() for buffer in model.buffers()],
        "stats": tutti.stats(),
    }


def run_example(name, device, steps=STEPS):
    return run(EXAMPLES / f"{name}.py", device, "--steps", steps, *SITUATIONS[name][2])


def run_mistaken_form(name, kind):
    size, strategy, option = SITUATIONS[name]
    tutti.configure(devices=f"{size}x{kind}", strategy="auto" if name == "conv_autoencoder" else strategy)
    tutti.reset_stats()
    return run(Path(__file__).parent / f"mistaken/cuda_{name}.py", STEPS, *option[1:])


if __name__ == "__main__":
    sys.path.append(str(EXAMPLES))
    torch.set_default_dtype(torch.float64)
    torch.save({name: run_mistaken_form(name, sys.argv[1]) for name in SITUATIONS}, sys.argv[2])
