"""Makes a script that was written for CUDA run on the pool.

The few entry points that take a device are replaced, so every other op costs what it did. A `TorchFunctionMode` would
catch them all in one place, but slows every op, holds for one thread only, and turns off PyTorch's fast paths.
"""

import torch

from . import amp, checkpoints, checks, cuda, data_parallel, legacy, memory, modules, processes, streams, tensors


def redirect_cuda() -> None:
    """From here on ``"cuda"``, ``"cuda:N"``, integer devices and ``.cuda()`` mean tutti, and ``torch.cuda`` describes
    the pool. It holds for every thread and for the processes of `multiprocessing`, and cannot be undone.

    Call it before importing code that says ``from torch import zeros``, which would keep the stock function.
    """
    # The mark is on what is patched, which outlives a reload of this package.
    if vars(torch.cuda).get("_redirected_to_tutti"):
        return
    vars(torch.cuda)["_redirected_to_tutti"] = True
    for part in (tensors, legacy, checks, modules, data_parallel, cuda, memory, streams, amp, checkpoints, processes):
        part.install()
    if torch.distributed.is_available():
        from . import distributed, lightning  # which a PyTorch without it cannot import

        distributed.install()
        lightning.install()
