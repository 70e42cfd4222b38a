"""scikit-build-core, for someone who has only PyTorch and a compiler.

`pip install --no-build-isolation .` installs no build requirements. Those that are missing are fetched into a
temporary folder, so the user's environment gains nothing but tutti.
"""

import importlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib import metadata
from typing import Any

OLDEST_BACKEND = (0, 11)


def has_backend() -> bool:
    try:
        version = metadata.version("scikit-build-core")
    except metadata.PackageNotFoundError:
        return False
    return tuple(map(int, re.findall(r"\d+", version)[:2])) >= OLDEST_BACKEND


def borrow(requirements: list[str], scratch: str) -> None:
    """Makes these packages, and their programs, available to this process."""
    if not requirements:
        return
    folder = tempfile.mkdtemp(dir=scratch)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--target", folder]
    if subprocess.run([*pip, *requirements]).returncode != 0:
        sys.exit(f"tutti: the build needs {', '.join(requirements)}, which could not be fetched. Install them first.")
    sys.path.insert(0, folder)
    os.environ["PATH"] = os.pathsep.join([os.path.join(folder, "bin"), os.environ.get("PATH", os.defpath)])
    importlib.invalidate_caches()


def forward(hook: str, needs_cmake: bool = False) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with tempfile.TemporaryDirectory() as scratch:
            if not has_backend():
                borrow(["scikit-build-core>={}.{}".format(*OLDEST_BACKEND)], scratch)
            backend = importlib.import_module("scikit_build_core.build")
            if needs_cmake:
                # These are CMake and Ninja, each only where the machine has none that will do.
                borrow(backend.get_requires_for_build_wheel(), scratch)
            return getattr(backend, hook)(*args, **kwargs)

    return call


build_sdist = forward("build_sdist")
build_wheel = forward("build_wheel", needs_cmake=True)
get_requires_for_build_wheel = forward("get_requires_for_build_wheel")
prepare_metadata_for_build_wheel = forward("prepare_metadata_for_build_wheel", needs_cmake=True)
