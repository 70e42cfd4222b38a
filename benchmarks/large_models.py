"""Trains a large job in the dry run of CUDA, and predicts its step on imagined pools of H100s under each strategy.

python tests/drycuda/run.py benchmarks/large_models.py --job llama_8b --gpus 8 64
"""

import argparse
import importlib
import resource

import drycuda
from bench import positive
from counting import open_device
from large_jobs import LARGE_JOBS
from report import markdown

STRATEGIES = ["auto", "data", "pipeline", "tensor"]
# What tutti's plans may use of an H100's 80 GiB.
MEMORY_BYTES = 73 << 30
STEPS = 3


def train_and_predict(name: str, counts: list[int], strategies: list[str]) -> tuple[int, list[list[str]]]:
    """The peak of the host's memory while it trains, and a row for each pool."""
    open_device("tutti")
    forecast = importlib.import_module("forecast")
    job = LARGE_JOBS[name]("tutti")
    for index in range(STEPS):
        job.step(*job.batch(index)).item()
    host_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    pools = [forecast.Pool(n, MEMORY_BYTES, hardware="h100", strategy=each) for n in counts for each in strategies]
    rows = [
        [
            str(pool.devices),
            pool.strategy,
            f"{1000 * found.seconds:.0f}",
            f"{found.busy_seconds / found.seconds:.0%}",
            f"{found.peak_bytes / 2**30:.0f}",
            f"{found.plan_seconds:.1f}",
            found.plan,
        ]
        for pool, found in zip(pools, forecast.predict(job, 1, pools), strict=True)
    ]
    return host_bytes, rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--job", choices=LARGE_JOBS, default="llama_8b")
    parser.add_argument("--gpus", nargs="+", type=positive, default=[8, 16, 32, 64])
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=STRATEGIES)
    args = parser.parse_args()
    host_bytes, rows = drycuda.call(train_and_predict, args.job, args.gpus, args.strategies, DRYCUDA_GPUS=8)
    print(f"{STEPS} steps of {args.job} in the dry run on 8 GPUs took {host_bytes / 2**30:.1f} GiB of host memory.\n")
    print("A PREDICTION for H100s, not a measurement. Only the time of planning is measured.\n")
    print(markdown([["GPUs", "strategy", "ms a step", "busy", "peak GiB", "planning, s", "plan"], *rows]))


if __name__ == "__main__":
    main()
