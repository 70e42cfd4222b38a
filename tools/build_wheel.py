"""Builds the manylinux wheel, which has a library for each supported minor version of PyTorch, into dist/.

It runs in the development environment, whose CUDA libraries and headers serve all those versions.
"""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "build/wheel"
BIN = Path(sys.executable).parent
OLDEST_MINOR = 11
# Each installation of PyTorch brings these.
FROM_PYTORCH = ["libtorch*", "libc10*", "libgomp*", "libtutti*"]
# It prints nothing for an interpreter that lacks its headers or the GIL.
PRINT_TAG = """
import os, sys, sysconfig
if os.path.exists(sysconfig.get_path("include") + "/Python.h") and not sysconfig.get_config_var("Py_GIL_DISABLED"):
    print(end="cp%d%d" % sys.version_info[:2])
"""


def run(*command: object, **variables: str) -> str:
    """Prints its output only if it fails."""
    path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    options = {"env": os.environ | {"PATH": path} | variables, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    result = subprocess.run([*map(str, command)], text=True, check=False, **options)
    if result.returncode != 0:
        sys.exit(f"{result.stdout[-6000:]}\nThis failed: {' '.join(map(str, command))}")
    return result.stdout


def supported_versions() -> list[str]:
    """From the oldest up to the one that the project is developed with."""
    major, newest = metadata.version("torch").split(".")[:2]
    return [f"{major}.{minor}" for minor in range(OLDEST_MINOR, int(newest) + 1)]


def find_pythons() -> dict[str, str]:
    """This interpreter, and one of each other version from 3.10 on the path, in pyenv or in a manylinux image."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    folders = [*map(Path, os.get_exec_path()), *pyenv.glob("versions/*/bin"), *Path("/opt/python").glob("cp*/bin")]
    found: dict[str, str] = {}
    for python in [sys.executable, *(path for folder in folders for path in sorted(folder.glob("python3.1[0-9]")))]:
        if tag := subprocess.run([python, "-c", PRINT_TAG], capture_output=True, text=True, check=False).stdout:
            found.setdefault(tag, str(python))
    return found


def fetch_torch(version: str) -> str:
    """The folder to put on the path for that version. It is empty for the one that is installed."""
    if metadata.version("torch").startswith(f"{version}."):
        return ""
    folder = WORK / f"torch-{version}"
    if not folder.exists():
        run("python", "-m", "pip", "install", "--no-deps", "--no-compile", "--target", folder, f"torch=={version}.*")
    # It looks for CUDA's libraries next door, and the build for their headers.
    for name in ("nvidia", "triton"):
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(Path(sysconfig.get_path("purelib"), name))
    return str(folder)


def install_libraries(version: str, pythons: list[str], package: Path, jobs: int) -> None:
    """All versions share one build folder, so the half without LibTorch is compiled once."""
    build, path = WORK / "build", fetch_torch(version)
    run("python", "-c", "import torch", PYTHONPATH=path)
    options = [f"-DPython_EXECUTABLE={sys.executable}", f"-DTUTTI_OTHER_PYTHONS={';'.join(pythons)}"]
    run("cmake", "-S", ROOT, "-B", build, "-G", "Ninja", "-DTUTTI_WHEEL=ON", *options, PYTHONPATH=path)
    run("cmake", "--build", build, "--parallel", jobs, PYTHONPATH=path)
    run("cmake", "--install", build, "--strip", "--prefix", package)
    if not (package / f"_torch_{version.replace('.', '_')}/libtutti_cuda.so").exists():
        sys.exit(f"The build for PyTorch {version} has no CUDA graphs. It needs a CUDA build of PyTorch in .venv.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", nargs="+", default=supported_versions(), metavar="VERSION", help="such as 2.11")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--output", type=Path, default=ROOT / "dist")
    args = parser.parse_args()
    pythons = find_pythons()
    print(f"building for Python {', '.join(sorted(pythons))}", flush=True)

    stage = WORK / "stage"
    shutil.rmtree(stage, ignore_errors=True)
    python_half = ["--no-build-isolation", "--no-deps", "--config-settings=wheel.cmake=false"]
    run("python", "-m", "pip", "wheel", *python_half, "--config-settings=wheel.platlib=true", "-w", stage, ROOT)
    run("wheel", "unpack", "--dest", stage / "unpacked", *stage.glob("*.whl"))
    (unpacked,) = (stage / "unpacked").iterdir()
    for version in args.torch:
        print(f"building for PyTorch {version}", flush=True)
        install_libraries(version, list(pythons.values()), unpacked / "tutti", args.jobs)

    (stage / "packed").mkdir()
    run("wheel", "pack", "--dest-dir", stage / "packed", unpacked)
    retagged = [
        "--python-tag",
        ".".join(sorted(pythons)),
        "--abi-tag",
        "none",
        "--platform-tag",
        f"linux_{os.uname().machine}",
    ]
    run("wheel", "tags", "--remove", *retagged, *stage.glob("packed/*.whl"))
    excluded = [f"--exclude={pattern}" for pattern in FROM_PYTORCH]
    run("auditwheel", "repair", *excluded, "--wheel-dir", stage / "repaired", *stage.glob("packed/*.whl"))
    args.output.mkdir(parents=True, exist_ok=True)
    print("wrote", shutil.copy(*stage.glob("repaired/*.whl"), args.output))


if __name__ == "__main__":
    main()
