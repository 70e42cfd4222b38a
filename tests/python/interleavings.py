"""Replays sim's logs of its streams as GPUs would run them: late, and with all streams sharing a few queues.

A hardware queue runs its work in order, whichever streams that came from. A wait holds it up until its event has been
recorded, and one of NCCL's kernels until the kernels at all its other ends have begun.
"""

import collections
import itertools
from typing import NamedTuple


class Step(NamedTuple):
    device: tuple[int, int]
    stream: int
    kind: str
    """record, wait or exchange"""
    names: tuple[object, ...]
    """The event, or the ends of the copies."""


def threads_of(logs):
    """What each thread has queued, from the text of each machine's log. Waits for earlier events are left out."""
    threads, fresh = collections.defaultdict(list), itertools.count(-1, -1)
    for rank, text in enumerate(logs):
        lines = [line.split() for line in text.splitlines()]
        awaited = {words[-1] for words in lines if words[3] == "wait"}
        events = awaited & {words[-1] for words in lines if words[3] == "record"}
        for thread, index, stream, kind, *rest in lines:
            steps, device = threads[rank, thread], (rank, int(index))
            if kind == "exchange":
                # As PyTorch's backend does, on a stream of its own.
                own, before, after = int(rest[0]), (next(fresh),), (next(fresh),)
                steps += [Step(device, int(stream), "record", before), Step(device, own, "wait", before)]
                steps += [Step(device, own, kind, tuple(rest[1:])), Step(device, own, "record", after)]
                steps += [Step(device, int(stream), "wait", after)]
            elif rest and rest[0] in events:
                steps.append(Step(device, int(stream), kind, ((rank, rest[0]),)))
    return list(threads.values())


def interleave(threads, rng, queues):
    """Each hardware queue's work, if threads take turns of random lengths. None waits for an unrecorded event."""
    queued, recorded, left = collections.defaultdict(list), set(), [collections.deque(steps) for steps in threads]
    while left := [steps for steps in left if steps]:
        steps = rng.choice(left)
        for _ in range(min(len(steps), rng.choice([1, 4, 16, 1000]))):
            if steps[0].kind == "wait" and steps[0].names[0] not in recorded:
                break
            step = steps.popleft()
            if step.kind == "record":
                recorded.add(step.names[0])
            queued[step.device, step.stream % queues].append(step)
    return list(queued.values())


def other_end(name):
    return {"+": "-", "-": "+"}[name[0]] + name[1:]


def deadlocks(threads, rng):
    happened, sleepers = set(), collections.defaultdict(list)
    queues = [collections.deque(steps) for steps in interleave(threads, rng, rng.choice([1, 2, 4, 8]))]
    ready = list(queues)
    while ready:
        queue = ready.pop()
        while queue:
            _, _, kind, names = queue[0]
            for name in names if kind != "wait" else ():
                happened.add(name)
                ready += sleepers.pop(name, [])
            needed = map(other_end, names) if kind == "exchange" else names
            if (missing := next((name for name in needed if name not in happened), None)) is not None:
                sleepers[missing].append(queue)
                break
            queue.popleft()
    return any(queues)
