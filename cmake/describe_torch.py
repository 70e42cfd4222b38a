"""Prints, as CMake code, where this interpreter's PyTorch is and how it was built."""

import re
import sys
from pathlib import Path

import torch


def openmp_runtime() -> str:
    """The OpenMP library that importing PyTorch loaded, whether the wheel's own or the environment's."""
    maps = Path("/proc/self/maps")
    loaded = re.findall(r"/.*/lib(?:gomp|omp|iomp5)\b[^/\n]*$", maps.read_text(), re.M) if maps.exists() else []
    own = [path for path in loaded if Path(path).is_relative_to(Path(torch.__file__).resolve().parent)]
    return (own or loaded or [""])[0]


def main() -> None:
    facts = {
        "TORCH_ROOT": Path(torch.__file__).parent,
        "TORCH_VERSION": torch.__version__,
        "TORCH_CXX11_ABI": int(torch.compiled_with_cxx11_abi()),
        "TORCH_OPENMP": openmp_runtime(),
        "TORCH_PYTHON_PREFIX": sys.prefix,
    }
    for name, value in facts.items():
        print(f"set({name} [==[{value}]==])")


if __name__ == "__main__":
    main()
