"""Builds tutti against the PyTorch of this interpreter, compares it with the CPU on the GPUs, and times it there.

It installs and downloads nothing. It needs a C++20 compiler, CMake, and Ninja or make. Without pytest it compares only
the six reference jobs.
"""

import argparse
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
STRATEGIES = ["data", "pipeline", "tensor"]
# The first are run under every strategy.
OF_STRATEGIES = ["test_workloads", "test_patterns"]
OF_KERNELS = ["test_cuda_lowering", "test_bad_data", "test_rules", "test_optimizers", "test_rnn", "test_random"]
# With this, the numbers are compared without TF32, whatever PyTorch's flags say.
EXACT = {"NVIDIA_TF32_OVERRIDE": "0"}
# Of the time that is left after the build.
SHARE_OF_TESTS = 0.55


class Stage(NamedTuple):
    name: str
    arguments: list[str]


def count_gpus() -> int:
    """In a process of its own, so that this one holds no context."""
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    answer = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    if answer.returncode != 0:
        sys.exit(f"{sys.executable} cannot import PyTorch. Name a Python that can: make test-gpu PYTHON=...")
    return int(answer.stdout.split()[-1])


def find_program(*names: str) -> str | None:
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    return next(filter(None, (shutil.which(name, path=path) for name in names)), None)


def build(folder: Path) -> Path:
    """Returns a folder that holds the whole package."""
    cmake, ninja = find_program("cmake"), find_program("ninja")
    needs = {
        "CMake 3.24 or later": cmake,
        "Ninja or make": ninja or find_program("make"),
        "a C++20 compiler": os.environ.get("CXX") or find_program("c++", "g++", "clang++"),
        "Python's headers": (Path(sysconfig.get_path("include")) / "Python.h").exists(),
    }
    if missing := [name for name, found in needs.items() if not found]:
        sys.exit(f"tutti cannot be built here. Missing: {', '.join(missing)}.")
    configure = [cmake, "-S", ROOT, "-B", folder, f"-DPython_EXECUTABLE={sys.executable}"]
    if ninja and not (folder / "CMakeCache.txt").exists():
        configure += ["-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={ninja}"]
    jobs = str(len(os.sched_getaffinity(0)))
    for command in (configure, [cmake, "--build", folder, "--target", "tutti_python", "--parallel", jobs]):
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
        if result.returncode != 0:
            sys.exit(f"{result.stdout[-6000:]}\nThe build failed.")
    staged = folder / "staged"
    shutil.rmtree(staged, ignore_errors=True)
    for half in (ROOT, folder):
        shutil.copytree(half / "python" / "tutti", staged / "tutti", dirs_exist_ok=True)
    return staged


def run(stage: Stage, environment: dict[str, str], deadline: float) -> tuple[bool, str]:
    """Whether it passed, and what it printed. At the deadline it is killed, with all that it started."""
    with subprocess.Popen(
        [sys.executable, "-u", *stage.arguments],
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return False, process.communicate()[0] + "\nIt ran out of time. Give more with --minutes."
        except KeyboardInterrupt:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    return process.returncode == 0, output


def parity_stages(kind: str, gpus: int, only: str | None) -> list[Stage]:
    if importlib.util.find_spec("pytest") is None:
        print("pytest is not installed, so only the six jobs are compared.")
        pool = ",".join(f"{kind}:{index % gpus}" for index in range(max(3, gpus))) if gpus else f"3x{kind}"
        return [Stage(f"six jobs, {each}", [__file__, "--compare-jobs", pool, each]) for each in STRATEGIES]
    pytest = ["-m", "pytest", "-q", "--tb=short", "--maxfail=10", "-p", "no:cacheprovider", "--kind", kind]
    pytest += ["-k", only] if only else []
    runs = [(file, each) for file in OF_STRATEGIES for each in STRATEGIES] + [(file, "data") for file in OF_KERNELS]
    return [Stage(f"{file}, {each}", [*pytest, f"tests/python/{file}.py", "--strategy", each]) for file, each in runs]


def benchmark_stage(gpus: int) -> Stage:
    """Each contender has a process of its own, and only tutti's imports it."""
    contenders = ["stock", "ddp", "tutti"] if gpus > 1 else ["stock", "tutti"]
    size = ["--gpus"] if gpus else ["--small", "--steps", "2", "--jobs", "language_model"]
    return Stage("benchmark", ["benchmarks/bench.py", "--rounds", "1", *size, "--contenders", *contenders])


def compare_jobs(pool: str, strategy: str) -> None:
    import torch

    import tutti
    from workloads import WORKLOADS

    torch.set_default_dtype(torch.float64)
    tutti.configure(devices=pool, strategy=strategy)
    for name, make in WORKLOADS.items():
        results = []
        for device in ("tutti", "cpu"):
            job = make(device, small=True)
            losses = [job.step(*job.batch(index)) for index in range(5)]
            results.append([tensor.cpu() for tensor in (*losses, *job.models.state_dict().values())])
        torch.testing.assert_close(*results, rtol=1e-6, atol=1e-8, msg=f"{name}: {{}}".format)
    print(f"{len(WORKLOADS)} jobs match the CPU on {pool}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", default="cuda", choices=["cuda", "sim"], help="sim tries this script without a GPU")
    parser.add_argument("--build", type=Path, default=ROOT / "build" / "gpu", metavar="FOLDER")
    parser.add_argument("--minutes", type=float, default=9, help="for everything, the build included")
    parser.add_argument("--only", metavar="EXPRESSION", help="selects tests, as pytest's -k does")
    parser.add_argument("--compare-jobs", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.compare_jobs:
        return compare_jobs(*args.compare_jobs)

    start = time.monotonic()
    deadline = start + 60 * args.minutes
    gpus = count_gpus() if args.kind == "cuda" else 0
    if args.kind == "cuda" and gpus == 0:
        sys.exit(f"No GPU was found, so nothing was tested: the PyTorch of {sys.executable} sees none.")
    print(f"Building in {args.build}", flush=True)
    paths = [build(args.build.resolve()), ROOT / "benchmarks", os.environ.get("PYTHONPATH")]
    print(f"Built after {time.monotonic() - start:.0f} s", flush=True)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TUTTI_")}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))

    failed = []

    def show(stage: Stage, passed: bool, output: str, lines: int) -> None:
        print(f"== {stage.name}: {'passed' if passed else 'FAILED'} after {time.monotonic() - start:.0f} s")
        print("\n".join(output.splitlines()[-(lines if passed else 60) :]), flush=True)
        failed.extend([] if passed else [stage.name])

    stages = parity_stages(args.kind, gpus, args.only)
    tests_end = time.monotonic() + SHARE_OF_TESTS * (deadline - time.monotonic())
    for_tests = environment | EXACT | {"OMP_NUM_THREADS": "2"}
    with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // 2)) as threads:
        for stage, result in zip(stages, threads.map(lambda s: run(s, for_tests, tests_end), stages), strict=True):
            show(stage, *result, lines=1)

    benchmark = benchmark_stage(gpus)
    show(benchmark, *run(benchmark, environment | ({} if gpus else {"TUTTI_DEVICES": "2xsim"}), deadline), lines=10)
    if failed:
        sys.exit(f"Failed: {'; '.join(failed)}")
    print("Everything passed" + (f" on {gpus} GPU(s)." if gpus else " on sim. No GPU was used."))


if __name__ == "__main__":
    main()
