"""The `tutti` command. A subcommand is a function that declares its options and names its handler, listed in `main`."""

import argparse
import contextlib
import json
import math
import os
import sys
from collections.abc import Sequence
from typing import Any

from . import _doctor, _machines, _plan, _samples, configure
from ._errors import Error
from ._redirect import redirect_cuda
from ._reporting import reporting, warning_if_unused
from ._script import run_as_main


def _writable(path: str) -> str:
    """Checked before the script runs, which may take days."""
    folder = os.path.dirname(path) or "."
    if not path or os.path.isdir(path) or not os.path.isdir(folder):
        raise argparse.ArgumentTypeError(f"{path!r} is not a file in a folder that exists")
    if not os.access(path if os.path.exists(path) else folder, os.W_OK):
        raise argparse.ArgumentTypeError(f"you may not write to {path!r}")
    return path


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return int(text)


def _add_script(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("argv", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS ...]", help="passed on as they are")
    parser.set_defaults(parser=parser)


def _script_of(options: argparse.Namespace) -> list[str]:
    argv: list[str] = options.argv[1:] if options.argv[:1] == ["--"] else options.argv
    if not argv:
        options.parser.error("name a script, or a module after -m")
    return argv


def _add_run(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run a script that was written for CUDA on the pool",
        description="Run a Python script with cuda, cuda:N and .cuda() meaning tutti. Under torchrun, it runs once, on "
        "the devices of all the machines.",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--report",
        type=str if _machines.is_worker() else _writable,
        metavar="PATH",
        help="write an HTML report when the script ends",
    )
    parser.add_argument(
        "--data", metavar="MODULE:FUNCTION", help="gives the datasets that this machine loads for tutti.DataLoader"
    )
    parser.add_argument(
        "--data-workers",
        type=_count,
        default=max(1, min(16, len(os.sched_getaffinity(0)) // 2)),
        metavar="COUNT",
        help="how many processes load them (%(default)s)",
    )
    _add_script(parser)
    parser.set_defaults(handler=_run)


def _run(options: argparse.Namespace) -> int:
    argv = _script_of(options)
    with _machines.joined():
        redirect_cuda()
        with reporting(options.report) if options.report else contextlib.nullcontext(), warning_if_unused():
            run_as_main(argv, is_module=options.is_module)
    return 0


def _add_plan(commands: Any) -> None:
    parser = commands.add_parser(
        "plan",
        help="say whether a script fits on GPUs that this machine need not have",
        description="Record a script's first training step, compute nothing, and predict its plan, memory and time. "
        "The exit status is 1 if it fits on none of the numbers of GPUs.",
        usage="%(prog)s --assume GPU [options] (SCRIPT | -m MODULE) [ARGS ...]",
        allow_abbrev=False,
    )
    parser.add_argument("--assume", required=True, metavar="GPU", help="h100, a100, rtx4090 or t4")
    parser.add_argument("--gpus", type=_count, metavar="COUNT", help="how many; by default 1, 2, 4 and 8")
    parser.add_argument("--memory", metavar="SIZE", help="what plans may use of each, such as 11GiB, for another card")
    parser.add_argument("--host-memory", metavar="SIZE", help="what may be offloaded to the host (64GiB)")
    parser.add_argument("--report", type=_writable, metavar="PATH", help="write an HTML report")
    parser.add_argument("--json", action="store_true", help="print the answer as JSON")
    _add_script(parser)
    parser.set_defaults(handler=_predict)


def _predict(options: argparse.Namespace) -> int:
    script = _plan.first_step_of(_script_of(options), is_module=options.is_module)

    def step() -> None:
        script()
        # The options overrule what the script has set.
        configure(memory=options.memory, host_memory=options.host_memory)

    # The script may change its folder.
    report = options.report and os.path.abspath(options.report)
    try:
        configure(memory=options.memory, host_memory=options.host_memory)
        redirect_cuda()
        fits, table = _plan.plan_with_table(step, options.assume, options.gpus or _plan.GPU_COUNTS, report)
    except Error as error:
        raise SystemExit(str(error)) from None
    fits_any = any(fit["fits"] for fit in fits)
    if options.json:
        print(json.dumps(fits, indent=2))
    else:
        print(f"A prediction for {options.assume}. Nothing was computed.\n\n{table}", end="")
        if options.gpus or not fits_any:
            print(f"\n{fits[-1]['details'].rstrip()}")
    return 0 if fits_any else 1


def _add_doctor(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check the pool's devices and links",
        description="List the pool's devices and links, and check a short training run against the CPU. "
        "The exit status is 1 if something is wrong.",
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument("--timeout", type=_seconds, default=120, metavar="SECONDS", help="give up after this (120)")
    parser.set_defaults(handler=_examine)


def _examine(options: argparse.Namespace) -> int:
    findings = _doctor.examine(options.timeout)
    print(json.dumps(findings, indent=2) if options.json else _doctor.as_text(findings))
    return 0 if findings["ok"] else 1


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    parser = argparse.ArgumentParser(
        prog="tutti", description="All the devices of a machine as one PyTorch device.", allow_abbrev=False
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for add in (_add_run, _add_plan, _add_doctor):
        add(commands)
    is_worker = _machines.is_worker()
    # The other arguments are for rank 0, and may name files that only its machine has.
    if is_worker and not any(word.startswith("--data") for word in (sys.argv if argv is None else argv)):
        _machines.serve()
    options = parser.parse_args(argv)
    try:
        if getattr(options, "data", None):
            _samples.use(options.data, options.data_workers, is_worker=is_worker)
    except Error as error:
        raise SystemExit(str(error)) from None
    if is_worker:
        _machines.serve()
    status: int = options.handler(options)
    return status
