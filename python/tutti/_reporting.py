"""What `tutti run` says at the script's end: the report, and that tutti has had nothing to do."""

import atexit
import contextlib
import os
import sys
from collections.abc import Iterator
from weakref import WeakSet

from torch._compile import _disable_dynamo
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from . import _C, _host
from ._errors import Error

_STARTED_IN = os.getpid()
_optimizers: WeakSet[Optimizer] = WeakSet()


@_disable_dynamo
def _remember_names(optimizer: Optimizer, *_: object) -> None:
    """A model that lives in a function is gone by the time the report asks for its names."""
    if optimizer not in _optimizers:
        _optimizers.add(optimizer)
        _host.remember_names(p for each in _optimizers for group in each.param_groups for p in group["params"])


def remembering_names() -> RemovableHandle:
    """For as long as the context lasts."""
    handle: RemovableHandle = register_optimizer_step_post_hook(_remember_names)
    return handle


def _write(path: str) -> bool:
    try:
        _C.report(os.fsencode(path))
    except Error as error:
        print(f"tutti run: there is no report. {error}", file=sys.stderr)
        return False
    print(f"tutti run: wrote {path}", file=sys.stderr)
    return True


def _warn_if_unused() -> None:
    if os.getpid() == _STARTED_IN and not _C.has_launched():
        print(
            'tutti run: the script ran nothing on tutti. Check that its model and batches are on "cuda" or "tutti".',
            file=sys.stderr,
        )


@contextlib.contextmanager
def warning_if_unused() -> Iterator[None]:
    """Only for a script that succeeds. It is said at exit, since the script's threads may go on until then."""
    try:
        yield
    except SystemExit as ending:
        if ending.code in (None, 0) and not {"-h", "--help"} & set(sys.argv):
            atexit.register(_warn_if_unused)
        raise
    atexit.register(_warn_if_unused)


@contextlib.contextmanager
def reporting(path: str) -> Iterator[None]:
    """A report that cannot be written changes the exit status only if the script itself has succeeded."""
    # The script may change its folder, and may fork.
    path, process = os.path.abspath(path), os.getpid()
    hook = remembering_names()
    succeeded = False
    try:
        yield
        succeeded = True
    except SystemExit as ending:
        succeeded = ending.code in (None, 0)
        raise
    finally:
        hook.remove()
        if os.getpid() == process and not _write(path) and succeeded:
            raise SystemExit(1)
