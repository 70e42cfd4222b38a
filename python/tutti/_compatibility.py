"""Loads the extension that suits the installed PyTorch, or says why none does.

A build from source has one library, for exactly its PyTorch. The wheel has a folder for each minor version.
"""

import importlib
import importlib.util
import re
import sys
from pathlib import Path
from typing import NoReturn

import torch

_PREFIX = "_torch_"


def _refuse(reason: str) -> NoReturn:
    raise ImportError(
        f"{reason} Build it for this installation, in tutti's source folder: "
        "pip install --no-build-isolation --no-deps --force-reinstall ."
    ) from None


def _choose_from_wheel(installed: str) -> None:
    package = Path(__file__).parent
    folders = {path.name.removeprefix(_PREFIX).replace("_", "."): path for path in package.glob(f"{_PREFIX}*")}
    # Nightly builds and release candidates differ from their release.
    release = re.fullmatch(r"(\d+\.\d+)\.\d+(\+.*)?", installed)
    if release is None or release[1] not in folders:
        _refuse(
            f"This tutti is for the releases {', '.join(sorted(folders))} of PyTorch, but {installed} is installed."
        )
    sys.modules["tutti"].__path__.append(str(folders[release[1]]))


def _load() -> None:
    installed = str(torch.__version__)
    if importlib.util.find_spec("tutti._build_info") is None:
        _choose_from_wheel(installed)
    elif installed != (built := importlib.import_module("tutti._build_info")).TORCH_VERSION:
        _refuse(f"tutti was built against PyTorch {built.TORCH_VERSION}, but {installed} is installed.")

    owner = torch._C._get_privateuse1_backend_name()
    if owner not in ("privateuseone", "tutti"):
        raise ImportError(f"tutti needs PyTorch's one slot for an outside device, which '{owner}' has already taken.")

    if importlib.util.find_spec("tutti._C") is None:
        _refuse(f"This tutti has no extension for Python {sys.version.split()[0]}.")
    try:
        importlib.import_module("tutti._C")
    except ImportError as error:
        if "undefined symbol" not in str(error):
            raise
        _refuse(f"This build of PyTorch {installed} has another C++ interface than the one that tutti was built for.")


_load()
