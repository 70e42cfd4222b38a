"""Times one contender on one job, in processes of its own."""

import json
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import torch.multiprocessing

from contenders import CONTENDERS
from workloads import WORKLOADS


@dataclass(frozen=True)
class Trial:
    contender: str
    job: str
    small: bool
    warmup: int
    steps: int
    gpus: bool = False


@dataclass(frozen=True)
class Result:
    milliseconds: float
    """For one step, on average."""
    loss: float
    """Of the last step."""


def run_rank(rank: int, trial: Trial, scratch: Path) -> None:
    contender = CONTENDERS[trial.contender](rank, scratch, trial.gpus)
    contender.start()
    job = WORKLOADS[trial.job](contender.device, trial.small)
    contender.adapt(job)
    batches = [contender.share(job.batch(index)) for index in range(trial.warmup + trial.steps)]

    # The losses are kept, so that a lazy device has to compute them all.
    losses = [job.step(*batch) for batch in batches[: trial.warmup]]
    contender.wait()
    start = time.perf_counter()
    losses += [job.step(*batch) for batch in batches[trial.warmup :]]
    contender.wait()
    elapsed = time.perf_counter() - start

    if rank == 0:
        result = Result(1000 * elapsed / trial.steps, losses[-1].item())
        (scratch / "result.json").write_text(json.dumps(asdict(result)))
    contender.stop()


def measure(trial: Trial) -> Result:
    """If a process fails, ends the others and raises its error."""
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        processes = CONTENDERS[trial.contender].count_processes(trial.gpus)
        torch.multiprocessing.spawn(run_rank, (trial, scratch), nprocs=processes)
        return Result(**json.loads((scratch / "result.json").read_text()))
