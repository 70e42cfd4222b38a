"""`tutti` with direct links between the sim devices of different machines: imitated_nccl.py ARGUMENTS

The backend has no tags, and a call returns only when the other ends have made their own. So a run whose ends disagree
about the order hangs, or gets wrong data. Each call is also written to sim's log of its streams, as one kernel on a
stream that the backend has taken from the pool. interleavings.py replays those logs with nothing blocking the host.

  STREAM_LOGS     the folder for the logs
  ONLY_SENDS      the backend has neither groups nor collectives
  PUSHED_COPIES   as `tutti_sim_push_copies`
  DELIVERS_ZEROS  all that it sends arrives as zeros
"""

import collections
import os
import sys

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, ErrorType, _create_work_from_future

import injection
import tutti._cli
import tutti._machines

SIM = "ipu"


def finished():
    future = torch.futures.Future()
    future.set_result([])
    return _create_work_from_future(future)


class Imitation(Backend):
    def __init__(self, name, store, rank, size):
        super().__init__(rank, size)
        self.team, self.own, self.count = name, rank, size
        self.gloo = dist.ProcessGroupGloo(store, rank, size)
        self.stream, self.group, self.sent = None, None, collections.Counter()

    @property
    def supports_coalescing(self):
        return "ONLY_SENDS" not in os.environ

    def get_error(self):
        return ErrorType.SUCCESS

    def launch(self, kind, pieces):
        """Each piece is a tensor, a peer, and whether it is sent."""
        device = pieces[0][0].device.index
        self.stream = self.stream or injection.take_stream(device)
        ends, works, arrivals = [], [], []
        for tensor, peer, sends in pieces:
            link = (self.own, peer) if sends else (peer, self.own)
            self.sent[link] += 1
            ends.append(
                f"{'+' if sends else '-'}{self.team}:{link[0]}>{link[1]}:{self.sent[link]}:{kind}:{len(tensor)}"
            )
            if len(tensor) == 0:
                continue
            data = tensor.cpu() if sends else torch.empty_like(tensor, device="cpu")
            if sends and "DELIVERS_ZEROS" in os.environ:
                data.zero_()
            works.append((self.gloo.send if sends else self.gloo.recv)([data], peer, 0))
            arrivals += [] if sends else [(tensor, data)]
        injection.log(device, f"exchange {self.stream} {' '.join(ends)}".encode())
        for work in works:
            work.wait()
        for tensor, data in arrivals:
            tensor.copy_(data)
        return finished()

    def start_coalescing(self):
        self.group = []

    def end_coalescing(self):
        pieces, self.group = self.group, None
        return self.launch("send", pieces)

    def queue(self, *piece):
        if self.group is None:
            assert not self.supports_coalescing, "NCCL's backend would make a communicator for this pair"
            return self.launch("send", [piece])
        self.group.append(piece)
        return finished()

    def send(self, tensors, peer, tag):
        return self.queue(tensors[0], peer, True)

    def recv(self, tensors, peer, tag):
        return self.queue(tensors[0], peer, False)

    def among_all(self, kind, outputs, inputs):
        outputs[self.own].copy_(inputs[self.own])
        peers = [peer for peer in range(self.count) if peer != self.own]
        sides = [(inputs, True), (outputs, False)]
        return self.launch(kind, [(tensors[peer], peer, sends) for peer in peers for tensors, sends in sides])

    def alltoall(self, outputs, inputs, options):
        return self.among_all("all-to-all", outputs, inputs)

    def all_gather_single(self, output, own, options):
        return self.among_all("all-gather", output.view(self.count, -1), [own] * self.count)


def backends(store):
    spare, made = store.clone(), []

    def make(name, rank, size, device):
        made.append(backend := Imitation(name, dist.PrefixStore(name, spare.clone()), rank, size))
        return backend

    return SIM, make


if __name__ == "__main__":
    if folder := os.environ.get("STREAM_LOGS"):
        injection.log_streams(os.path.join(folder, os.environ["RANK"]).encode())
    if "PUSHED_COPIES" in os.environ:
        injection.push_copies()
    tutti._machines._direct_backends = backends
    sys.exit(tutti._cli.main())
