"""A process group of one rank. Each of its collectives is a copy at most, which is recorded like any other op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future

from .._errors import Error

_Tensors = Sequence[Tensor]


def _done(result: Any = None) -> Any:
    future: Any = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


def _copied(targets: _Tensors, sources: _Tensors) -> Any:
    if len(targets) != len(sources) or any(a.numel() != b.numel() for a, b in zip(targets, sources, strict=True)):
        raise Error(
            "tutti: the script is rank 0 of 1, but this collective's tensors are sized for more ranks. "
            "Take their number from torch.distributed.get_world_size()."
        )
    for target, source in zip(targets, sources, strict=True):
        target.detach().copy_(source.detach().reshape(target.shape))
    return _done(list(targets))


class OneRank(torch.distributed.ProcessGroup):
    """The methods have the names and the order of arguments of c10d's, some of which differ between versions."""

    def __init__(self, *unused: Any) -> None:
        super().__init__(0, 1)

    def getBackendName(self) -> str:
        return "tutti"

    @property
    def group_name(self) -> Any:
        return torch.distributed.distributed_c10d._world.pg_names[self]

    def _keep(self, tensors: _Tensors, opts: Any = None) -> Any:
        return _done(list(tensors))

    def _copy_one(self, output: Tensor, source: Tensor, *options: Any, opts: Any = None) -> Any:
        return _copied([output], [source])

    def _copy_each(self, outputs: _Tensors, sources: _Tensors, opts: Any = None) -> Any:
        return _copied(outputs, sources)

    def _gather(self, outputs: Sequence[_Tensors], sources: _Tensors, opts: Any = None) -> Any:
        return _copied(outputs[0], sources)

    def _scatter(self, outputs: _Tensors, sources: Sequence[_Tensors], opts: Any = None) -> Any:
        return _copied(outputs, sources[0])

    def _wait(self, opts: Any = None) -> Any:
        return _done()

    def _refuse(self, *args: Any) -> Any:
        raise Error("tutti: the script is rank 0 of 1, so there is no other rank to send to or receive from.")


for _method, _names in {
    OneRank._keep: "allreduce allreduce_coalesced broadcast reduce",
    OneRank._copy_one: "all_gather_single _allgather_base gather_single reduce_scatter_single _reduce_scatter_base "
    "all_to_all_single alltoall_base",
    OneRank._copy_each: "alltoall all_gather_single_coalesced allgather_into_tensor_coalesced "
    "reduce_scatter_single_coalesced reduce_scatter_tensor_coalesced",
    OneRank._gather: "allgather gather",
    OneRank._scatter: "scatter reduce_scatter",
    OneRank._wait: "barrier",
    OneRank._refuse: "send recv recv_anysource",
}.items():
    for _name in _names.split():
        setattr(OneRank, _name, _method)
