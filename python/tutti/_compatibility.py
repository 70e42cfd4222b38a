"""Checks, before the extension is loaded, what would otherwise end in a crash or an undefined symbol."""

import torch

from ._build_info import TORCH_VERSION

if str(torch.__version__) != TORCH_VERSION:
    raise ImportError(
        f"tutti was built against PyTorch {TORCH_VERSION}, but {torch.__version__} is installed, and PyTorch's C++ "
        "interface differs between builds. Build it again, in tutti's source folder: "
        "pip install --no-build-isolation --no-deps --force-reinstall ."
    )

_owner = torch._C._get_privateuse1_backend_name()
if _owner not in ("privateuseone", "tutti"):
    raise ImportError(f"tutti needs PyTorch's one slot for an outside device, which '{_owner}' has already taken.")
