"""`tutti` with direct links between the sim devices of different machines: imitated_nccl.py ARGUMENTS

The backend is as strict as NCCL can be: it has no tags, and a call returns only when the other end has made its own.
A run whose two ends disagree about the order therefore hangs, or gets wrong data.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, _create_work_from_future

import tutti._cli
import tutti._machines

SIM = "ipu"


def finished():
    future = torch.futures.Future()
    future.set_result([])
    return _create_work_from_future(future)


class Imitation(Backend):
    def __init__(self, store, rank, size):
        super().__init__(rank, size)
        self.store, self.own, self.pairs = store, rank, {}

    def pair(self, peer):
        """Made at first use, and with the other end's rank in it."""
        if peer not in self.pairs:
            store = dist.PrefixStore(str(sorted([self.own, peer])), self.store)
            self.pairs[peer] = dist.ProcessGroupGloo(store, int(self.own > peer), 2)
        return self.pairs[peer], int(self.own < peer)

    def send(self, tensors, peer, tag):
        group, other = self.pair(peer)
        data = tensors[0].cpu()
        group.send([data.zero_() if os.environ.get("DELIVERS_ZEROS") else data], other, 0).wait()
        with open(os.environ["SENT_LOG"], "a") as log:
            print(data.numel(), file=log)
        return finished()

    def recv(self, tensors, peer, tag):
        group, other = self.pair(peer)
        data = torch.empty_like(tensors[0], device="cpu")
        group.recv([data], other, 0).wait()
        tensors[0].copy_(data)
        return finished()


def backends(store):
    spare, made = store.clone(), []

    def make(name, rank, size):
        made.append(Imitation(dist.PrefixStore(name, spare.clone()), rank, size))
        return made[-1]

    return SIM, make


if __name__ == "__main__":
    tutti._machines._direct_backends = backends
    sys.exit(tutti._cli.main())
