"""The `tutti` command. A subcommand is a function that declares its options and names its handler, listed in `main`."""

import argparse
from collections.abc import Sequence
from typing import Any

from ._redirect import redirect_cuda
from ._script import run_as_main


def _add_run(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run a script that was written for CUDA on the pool",
        description="Run a Python script with cuda, cuda:N and .cuda() meaning tutti.",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]",
        allow_abbrev=False,
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("argv", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS ...]", help="passed on as they are")
    parser.set_defaults(handler=_run, parser=parser)


def _run(options: argparse.Namespace) -> int:
    argv = options.argv[1:] if options.argv[:1] == ["--"] else options.argv
    if not argv:
        options.parser.error("name a script, or a module after -m")
    redirect_cuda()
    run_as_main(argv, is_module=options.is_module)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    parser = argparse.ArgumentParser(
        prog="tutti", description="All the devices of a machine as one PyTorch device.", allow_abbrev=False
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for add in (_add_run,):
        add(commands)
    options = parser.parse_args(argv)
    status: int = options.handler(options)
    return status
