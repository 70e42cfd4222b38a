"""Runs the parity and property tests on other pools than their usual one: test_pools.py [4xsim:tensor ...]

With no pool named, it takes each forced strategy on CPU and sim pools of 2, 3 and 4.
"""

import argparse
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

STRATEGIES = ("data", "pipeline", "tensor")
EVERY_POOL = [f"{size}x{kind}:{strategy}" for size in (2, 3, 4) for kind in ("sim", "cpu") for strategy in STRATEGIES]


def options_for(pool: str) -> list[str]:
    if not (match := re.fullmatch(r"(\d+)x(cpu|sim|cuda):(\w+)", pool)):
        sys.exit(f"{pool} is not a pool with a strategy, as 4xsim:tensor is.")
    return [f"--size={match[1]}", f"--kind={match[2]}", f"--strategy={match[3]}"]


def passes(pool: str, options: list[str]) -> bool:
    # The tests of CUDA's kernels choose their own pools, of whichever kind of accelerator there is.
    selection = ["-m", "not own_pool", "--ignore=tests/python/test_cuda_lowering.py"]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *selection, *options]
    # The runs share the cores, so the reference on the CPU must not spin on all of them.
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    report = result.stdout + result.stderr if result.returncode else result.stdout.splitlines()[-1]
    print(f"{pool}: {report}", flush=True)
    return result.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pools", nargs="*", default=EVERY_POOL)
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    options = [options_for(pool) for pool in args.pools]
    with ThreadPoolExecutor(args.jobs) as threads:
        failed = [pool for pool, ok in zip(args.pools, threads.map(passes, args.pools, options), strict=True) if not ok]
    if failed:
        sys.exit("Tests failed on " + ", ".join(failed) + ".")


if __name__ == "__main__":
    main()
