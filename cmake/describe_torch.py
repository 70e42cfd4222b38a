"""Prints, as CMake code, where this interpreter's PyTorch is and how it was built."""

import os
import re
import sys
from pathlib import Path

import torch


def loaded(name: str) -> list[str]:
    """The libraries that importing PyTorch loaded, whose names match this pattern."""
    maps = Path("/proc/self/maps")
    return re.findall(rf"/.*/lib(?:{name})\b[^/\n]*$", maps.read_text(), re.M) if maps.exists() else []


def openmp_runtime() -> str:
    """The wheel's own, or else the environment's."""
    found = loaded("gomp|omp|iomp5")
    own = [path for path in found if Path(path).is_relative_to(Path(torch.__file__).resolve().parent)]
    return (own or found or [""])[0]


def cuda_headers(runtime: str) -> str:
    """The folders of that runtime's headers, if they and the libraries to link are at hand."""
    package = Path(torch.__file__).parent
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    # Of the wheels that come with PyTorch, only Triton's has `crt`.
    folders = [
        root / "include" for root in (Path(runtime).parents[1], package.parent / "triton/backends/nvidia", toolkit)
    ]
    needs = [(folders[:1], "cuda_runtime_api.h"), (folders, "crt/host_config.h")]
    found = [next((str(folder) for folder in among if (folder / header).exists()), "") for among, header in needs]
    return ";".join(found) if all(found) and (package / "lib/libtorch_cuda.so").exists() else ""


def main() -> None:
    root = Path(torch.__file__).parent
    cuda = (loaded("cudart") or [""])[0]
    facts = {
        "TORCH_ROOT": root,
        "TORCH_VERSION": torch.__version__,
        "TORCH_CXX11_ABI": int(torch.compiled_with_cxx11_abi()),
        "TORCH_HAS_KINETO": int(torch.autograd.kineto_available() and (root / "include/kineto").is_dir()),
        "TORCH_OPENMP": openmp_runtime(),
        "TORCH_CUDA_HEADERS": cuda and cuda_headers(cuda),
        "TORCH_PYTHON_PREFIX": sys.prefix,
    }
    for name, value in facts.items():
        print(f"set({name} [==[{value}]==])")


if __name__ == "__main__":
    main()
