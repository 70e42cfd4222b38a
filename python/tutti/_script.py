"""Runs a script in this process as `python` would have: its `sys.argv`, `sys.path`, `__main__` and tracebacks."""

import builtins
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from types import ModuleType, TracebackType
from typing import Any

_PACKAGE = os.path.dirname(__file__) + os.sep


def run_as_main(argv: list[str], *, is_module: bool) -> None:
    """`argv[0]` is a file, a folder or zip file with a `__main__.py`, or a module. What it raises is passed on."""
    # `runpy.run_path` would put the old `__main__` back before the script's threads and exit handlers had finished.
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    run_module: Any = runpy._run_module_as_main  # type: ignore[attr-defined]  # what the interpreter itself calls
    safe_path = getattr(sys.flags, "safe_path", sys.flags.isolated)
    if not safe_path:
        del sys.path[0]
    sys.argv[:] = argv
    path = os.path.join(os.getcwd(), argv[0])
    try:
        if is_module:
            sys.path[:0] = [] if safe_path else [os.getcwd()]
            sys.argv[0] = "-m"
            run_module(argv[0])
        elif pkgutil.get_importer(path) is not None:
            sys.path.insert(0, path)
            run_module("__main__", alter_argv=False)
        else:
            sys.path[:0] = [] if safe_path else [os.path.dirname(os.path.realpath(path))]
            _run_file(path, main)
    except SystemExit:
        raise
    except BaseException as error:
        _report_without_our_frames(error)
        raise


def _run_file(path: str, main: ModuleType) -> None:
    loader = (SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader)("__main__", path)
    try:
        source = loader.get_data(path)
    except OSError as error:
        print(f"tutti: can't open file {path!r}: {error.strerror}", file=sys.stderr)
        raise SystemExit(2) from None
    code: Any = loader.get_code("__main__") if path.endswith(".pyc") else compile(source, path, "exec")
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    exec(code, vars(main))


def _report_without_our_frames(error: BaseException) -> None:
    """The interpreter is left to report the error, since it also chooses the exit status: Ctrl-C ends in SIGINT."""
    hook, frames = sys.excepthook, error.__traceback__

    def report(kind: type[BaseException], raised: BaseException, traceback: TracebackType | None) -> None:
        sys.excepthook = hook
        if raised is error:
            _drop_our_frames(error.with_traceback(frames), set())
            traceback = error.__traceback__
        hook(kind, raised, traceback)

    sys.excepthook = report


def _drop_our_frames(error: BaseException | None, seen: set[int]) -> None:
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    kept, entry = [], error.__traceback__
    while entry is not None:
        if not entry.tb_frame.f_code.co_filename.startswith(_PACKAGE):
            kept.append(entry)
        entry = entry.tb_next
    error.__traceback__ = None
    for entry in reversed(kept):
        error.__traceback__ = TracebackType(error.__traceback__, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    is_group = isinstance(error, getattr(builtins, "BaseExceptionGroup", ()))
    for other in (error.__cause__, error.__context__, *(error.exceptions if is_group else ())):  # type: ignore[attr-defined]
        _drop_our_frames(other, seen)
