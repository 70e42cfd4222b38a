"""What rank 0 spends on each other machine in a step, in the dry run of CUDA. Start it through tests/drycuda/run.py.

Every machine is a process on this one, and has a sequence for each of its GPUs. 32 machines take about 16 GiB.
"""

import argparse

import pools
from bench import positive
from gpu_jobs import GPU_JOBS
from report import markdown

WARM_UP_STEPS = 3
PATIENCE_SECONDS = 3600
# Two such GPUs hold the job. Generated kernels would have every process load a compiler.
VARIABLES = {"DRYCUDA_MEMORY": "160G", "TUTTI_KERNELS": "stock", "MALLOC_ARENA_MAX": 1}


def measure(job: str, machines: int, gpus: int, steps: int) -> list[str]:
    with pools.start(machines, gpus, TUTTI_TIMEOUT=PATIENCE_SECONDS, **VARIABLES) as cluster:
        request = ["train", job, "data", machines * gpus, WARM_UP_STEPS, steps]
        found = cluster.ask(request, seconds=PATIENCE_SECONDS)
        cluster.statuses(PATIENCE_SECONDS)
    each = [1000 * found["control_seconds"] / (machines - 1), found["control_bytes"] / 1024 / (machines - 1)]
    return [f"{machines} x {gpus}", *(f"{figure:.2f}" for figure in each), f"{1000 * found['core_seconds']:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", choices=GPU_JOBS, default="llama_8b")
    parser.add_argument("--machines", nargs="+", type=positive, default=[2, 32])
    parser.add_argument("--gpus", type=positive, default=1, help="in each machine")
    parser.add_argument("--steps", type=positive, default=3)
    args = parser.parse_args()
    if min(args.machines) < 2:
        parser.error("a pool of one machine has no other to control")
    header = ["pool", "ms for each worker", "KiB for each worker", "ms of all rank 0's threads"]
    print(markdown([header, *(measure(args.job, count, args.gpus, args.steps) for count in args.machines)]))


if __name__ == "__main__":
    main()
