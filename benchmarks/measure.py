"""Times contenders on a job. Each has processes of its own, which sleep while the others take their turns."""

import math
import sys
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any, TypeVar
from unittest import mock

from torch import nn

from contenders import CONTENDERS, Tuning
from machine import peak_resident_bytes
from processes import Failure, Group
from workloads import Job

# A turn cycles through this many batches. More would count as the contender's memory.
BATCHES = 3
FEWEST_STEPS = 3
# A tuning drops out if its best time is this many times another's: after the warm-up, after one round, and later.
HOPELESS = (2.0, 1.5, 1.25)

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Trial:
    contender: str
    build: Callable[[str], Job]
    """From a device. It is pickled."""
    tuning: Tuning = field(default_factory=dict)
    gpus: bool = False


@dataclass(frozen=True)
class Schedule:
    rounds: int = 3
    warmup: int = 3
    """Steps between the first and the timed ones."""
    seconds: float = 1.0
    """How long a turn of the first trial takes. The others run as many steps."""
    steps: int | None = None
    """In a turn, instead of `seconds`."""


@dataclass
class Result:
    tuning: Tuning = field(default_factory=dict)
    milliseconds: list[float] = field(default_factory=list)
    """For a step, on average, in each round."""
    script_milliseconds: list[float] = field(default_factory=list)
    """The same in CPU time of the thread that calls the step."""
    losses: list[float] = field(default_factory=list)
    """The last of each round, in the last process."""
    first_step_seconds: float = math.nan
    """From the first `.to(device)` until the first step's work is done."""
    peak_bytes: int = 0
    """Resident, summed over the processes."""
    imported_bytes: int = 0
    """The same before the job was built."""
    pool_peak_bytes: int | None = None
    refusal: str | None = None
    failure: str | None = None

    @property
    def median(self) -> float:
        """Infinite if it did not run to the end."""
        return math.inf if self.refusal or self.failure else median(self.milliseconds)


class Trainer:
    """One process's part of a trial."""

    def __init__(self, trial: Trial, rank: int, scratch: Path) -> None:
        self.contender = CONTENDERS[trial.contender](rank, scratch, trial.tuning, trial.gpus)
        self.contender.start()
        self.build, self.drawn, self.imported_bytes = trial.build, 0, peak_resident_bytes()

    def take_first_step(self) -> float:
        """Seconds from the first `.to(device)`, which leaves out drawing the weights and the batch."""
        moves, move = [], nn.Module.to

        def noted_move(*args: Any, **kwargs: Any) -> nn.Module:
            moves.append(time.perf_counter())
            return move(*args, **kwargs)

        with mock.patch.object(nn.Module, "to", noted_move):
            self.job = self.build(self.contender.device)
        self.contender.adapt(self.job)
        seconds = time.perf_counter() - moves[0]
        return seconds + self.run(1, settled=False)[0] / 1000

    def run(self, steps: int, settled: bool = True) -> tuple[float, float, float]:
        """Milliseconds a step on the clock and in this thread, and the last loss."""
        indices = range(self.drawn, self.drawn + min(steps, BATCHES))
        batches, self.drawn = [self.contender.share(self.job.batch(index)) for index in indices], indices.stop
        if settled:
            self.contender.wait()
        start, script_start = time.perf_counter(), time.thread_time()
        # The losses are kept, so that a lazy device has to compute them all.
        losses = [self.job.step(*batch) for batch in islice(cycle(batches), steps)]
        script = time.thread_time() - script_start
        self.contender.wait()
        return 1000 * (time.perf_counter() - start) / steps, 1000 * script / steps, losses[-1].item()

    def memory(self) -> tuple[int, int, int | None]:
        return peak_resident_bytes(), self.imported_bytes, self.contender.pool_peak_bytes()


class Entrant:
    """A trial's processes and its result so far. A failure ends the first and goes into the second."""

    def __init__(self, trial: Trial) -> None:
        self.trial, self.result, self.group = trial, Result(trial.tuning), None

    def attempt(self, action: Callable[..., None], *args: object) -> None:
        try:
            action(*args)
        except Failure as failure:
            print(f"{self.trial.contender} {self.trial.tuning or ''} failed:\n{failure}", file=sys.stderr)
            self.result.failure, self.group = str(failure).splitlines()[-1], None

    def warm_up(self, steps: int) -> None:
        count = CONTENDERS[self.trial.contender].count_processes(self.trial.gpus)
        self.group = Group(partial(Trainer, self.trial), count, fork=not self.trial.gpus)
        self.result.first_step_seconds = max(self.group.call("take_first_step"))
        self.warm_milliseconds = min(self.group.call("run", 1)[-1][0] for _ in range(steps))

    def take_turn(self, steps: int) -> None:
        clock, script, losses = zip(*self.group.call("run", steps), strict=True)
        peaks, imported, pools = zip(*self.group.call("memory"), strict=True)
        result = self.result
        result.milliseconds.append(max(clock))
        result.script_milliseconds.append(max(script))
        result.losses.append(losses[-1])
        result.peak_bytes, result.imported_bytes, result.pool_peak_bytes = sum(peaks), sum(imported), pools[0]

    def retire(self) -> None:
        if self.group:
            self.group.close()
        self.group = None


def drop_hopeless(team: list[Entrant], limit: float) -> None:
    times = {each: min([each.warm_milliseconds, *each.result.milliseconds]) for each in team if each.group}
    for entrant in [each for each in times if times[each] > limit * min(times.values())]:
        entrant.retire()
        team.remove(entrant)


def race(trials: dict[Key, list[Trial]], schedule: Schedule) -> dict[Key, Result]:
    """Runs the same steps of every trial, in turns, and returns the result of the fastest in each list."""
    teams = {key: [Entrant(trial) for trial in each] for key, each in trials.items()}

    def running() -> list[Entrant]:
        return [entrant for team in teams.values() for entrant in team if entrant.group]

    try:
        for team in teams.values():
            for entrant in team:
                entrant.attempt(entrant.warm_up, schedule.warmup)
            drop_hopeless(team, HOPELESS[0])
        pace = next((entrant.warm_milliseconds for entrant in running()), math.inf)
        steps = schedule.steps or max(FEWEST_STEPS, round(1000 * schedule.seconds / pace))
        for index in range(schedule.rounds):
            order = running()
            first = index * len(order) // schedule.rounds
            for entrant in order[first:] + order[:first]:
                entrant.attempt(entrant.take_turn, steps)
            for team in teams.values():
                drop_hopeless(team, HOPELESS[min(index + 1, len(HOPELESS) - 1)])
    finally:
        for entrant in running():
            entrant.retire()
    return {key: min((each.result for each in team), key=lambda result: result.median) for key, team in teams.items()}
