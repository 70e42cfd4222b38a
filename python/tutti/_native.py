"""Keeps Python out of the workers' CUDA calls."""

import sys


def register() -> None:
    """PyTorch routes some CUDA ops, such as `bmm`, through Python, so a worker that called one would need the GIL.

    The overrides go now rather than when a pool starts, because a kernel cannot safely be replaced while another thread
    may be calling it. That touches no GPU, and each op keeps its C++ kernel.
    """
    deregister = getattr(sys.modules.get("torch._native.registry"), "deregister_op_overrides", None)
    if deregister is not None:
        deregister(disable_dispatch_keys="CUDA")
