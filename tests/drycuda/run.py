"""Runs Python under drycuda, which is built first if it has changed: run.py train.py, or run.py -m pytest ...

The status is 77 where there can be no dry run, for lack of a CUDA build of PyTorch or of CUDA's headers.
"""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

HERE = Path(__file__).resolve().parent
CUDA_MAJOR = "13"
HEADERS = ["cuda_runtime_api.h", "cublas_v2.h", "cudnn.h", "crt/host_config.h", "nccl.h"]
FLAGS = ["-std=c++20", "-O1", "-Wall", "-Wno-deprecated-declarations", "-shared", "-fPIC", "-Wl,-Bsymbolic"]
# Programs open these by name.
ALIASES = ["libcuda.so.1", "libnvidia-ml.so.1"]


def skip(reason: str) -> NoReturn:
    print(f"The dry run of CUDA is skipped: {reason}.", file=sys.stderr)
    sys.exit(77)


def header_folders() -> list[Path]:
    """Those of the wheels that come with PyTorch, of which only Triton's has `crt`, and then a toolkit's."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    if not re.search(rf"^cuda\b.*= ['\"]{CUDA_MAJOR}\.", (torch / "version.py").read_text(), re.M):
        skip(f"this PyTorch is not built for CUDA {CUDA_MAJOR}")
    in_wheels = [f"nvidia/cu{CUDA_MAJOR}", "nvidia/cudnn", "nvidia/nccl", "triton/backends/nvidia"]
    roots = [*(torch.parent / each for each in in_wheels), Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))]
    folders = []
    for header in HEADERS:
        found = [root / "include" for root in roots if (root / "include" / header).exists()]
        if not found:
            skip(f"{header} is neither in PyTorch's NVIDIA wheels nor under CUDA_HOME")
        folders.append(found[0])
    return list(dict.fromkeys(folders))


def build() -> Path:
    """Returns the library's folder."""
    command = [os.environ.get("CXX", "c++"), *FLAGS, *(f"-isystem{folder}" for folder in header_folders())]
    sources = sorted((HERE / "src").iterdir())
    digest = hashlib.sha256(b"".join([repr(command).encode(), *(source.read_bytes() for source in sources)]))
    built = HERE.parents[1] / "build" / "drycuda" / digest.hexdigest()[:16]
    if built.exists():
        return built
    built.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=built.parent))
    try:
        compiled = [source for source in sources if source.suffix == ".cpp"]
        if subprocess.run([*command, *compiled, "-ldl", "-o", draft / "libdrycuda.so"]).returncode != 0:
            sys.exit("drycuda could not be built.")
        for alias in ALIASES:
            (draft / alias).symlink_to("libdrycuda.so")
        # Another process may have been first.
        if not built.exists():
            draft.rename(built)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return built


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    built = build()
    for name, first in ("LD_PRELOAD", built / "libdrycuda.so"), ("LD_LIBRARY_PATH", built), ("PYTHONPATH", HERE):
        os.environ[name] = os.pathsep.join(filter(None, [str(first), os.environ.get(name)]))
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    # Kernels compute nothing and take no time here, so tutti can neither check nor measure them.
    os.environ.setdefault("TUTTI_KERNELS", "unchecked")
    os.environ.setdefault("TUTTI_ASSUME", "h100")
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])


if __name__ == "__main__":
    main()
