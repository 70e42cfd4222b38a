"""What the machine has, and what a job asks of it: cores, memory and arithmetic."""

import math
import os
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch.utils import flop_counter

from workloads import Job


def usable_cores() -> int:
    """PyTorch's own choice, less what the affinity mask or a container's quota takes away."""
    cores = min(torch.get_num_threads(), len(os.sched_getaffinity(0)))
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.exists() else ("max", "")
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


def take_cores(share: int, shares: int) -> None:
    """Confines this process to one of some equal shares of the usable cores, with a thread for each core."""
    siblings: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        file = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        siblings.setdefault(file.read_text() if file.exists() else str(cpu), []).append(cpu)
    cores, count = list(siblings.values()), max(1, usable_cores() // shares)
    os.sched_setaffinity(0, [cpu for i in range(count) for cpu in cores[(share * count + i) % len(cores)]])
    torch.set_num_threads(count)


def describe_machine(gpus: bool = False) -> str:
    if gpus:
        return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M)
    processor = model[1] if model else platform.machine()
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{usable_cores()} cores of {processor} ({capability}), PyTorch {torch.__version__}"


def peak_resident_bytes() -> int:
    """Of this process. getrusage would count its parent's peak too."""
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def measure_fma_peak() -> float | None:
    """float32 FLOP/s of all usable cores at once, or None if the loop cannot be compiled."""
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "fma_peak"), Path(__file__).with_name("fma_peak.c")
        flags = ["-O2", "-march=native", "-ffp-contract=fast"]
        try:
            subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", program], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"The FMA peak is left out: {error}", file=sys.stderr)
            return None
        runs = [subprocess.Popen([program], stdout=subprocess.PIPE) for _ in range(usable_cores())]
        return sum(float(run.communicate()[0]) for run in runs)


def count_flops(job: Job) -> int:
    """Runs a step of a job on the CPU, and counts its matrix products, convolutions and attention.

    PyTorch's counter lacks the CPU's attention. It is counted as the two products forward and four backward that its
    definition takes, whatever the mask.
    """

    def attention(q: torch.Size, k: torch.Size, v: torch.Size, *_: Any, **__: Any) -> int:
        return flop_counter.sdpa_flop_count(q, k, v)

    formulas = {
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention,
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda _, *a, **__: 2 * attention(*a),
    }
    with flop_counter.FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        job.step(*job.batch(0))
    return counter.get_total_flops()
