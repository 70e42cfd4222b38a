"""The jobs cut in two by hand, at about half of their arithmetic, for torch.distributed.pipelining."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from workloads import Batch, Job


class Stage(nn.Module):
    """A function, and the modules and parameters that it uses."""

    def __init__(self, function: Callable[..., Any], *parts: nn.Module | nn.Parameter) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ParameterList(parts)

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


@dataclass
class Cut:
    stages: tuple[nn.Module, nn.Module]
    loss: Callable[[Tensor, Tensor], Tensor]
    input_and_target: Callable[..., Batch] = lambda *batch: (batch[0], batch[-1])
    loss_is_mean: bool = True
    max_gradient_norm: float | None = None


def token_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def dense_autoencoder(m: nn.ModuleDict) -> Cut:
    stages = nn.Sequential(m["encoder"], nn.ReLU()), nn.Sequential(m["decoder"], nn.Sigmoid())
    return Cut(stages, partial(F.mse_loss, reduction="sum"), loss_is_mean=False)


def wide_autoencoder(m: nn.ModuleDict) -> Cut:
    return Cut((m["encoder"], m["decoder"]), F.mse_loss)


def skip_autoencoder(m: nn.ModuleDict) -> Cut:
    down, up, out = m["net"].down, m["net"].up, m["net"].out

    def first(x: Tensor) -> Batch:
        far = down[1](down[0](x))
        near = down[2](far)
        return tuple(map(pack, (down[3](near), near, far)))

    def second(*sent: Tensor) -> Tensor:
        y, near, far = map(unpack, sent)
        return out(up[3](up[2](up[1](up[0](y) + near) + far)))

    pack, unpack = image_transport(down)
    return Cut((Stage(first, down), Stage(second, up, out)), F.binary_cross_entropy_with_logits)


def resnet18(m: nn.ModuleDict) -> Cut:
    net = m["net"]
    first, second = nn.Sequential(net.stem, *net.blocks[:4]), nn.Sequential(*net.blocks[4:], net.head)
    pack, unpack = image_transport(net)
    stages = Stage(lambda x: pack(first(x)), first), Stage(lambda x: second(unpack(x)), second)
    return Cut(stages, F.cross_entropy)


def image_transport(model: nn.Module) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
    """Gloo sends only contiguous tensors, so a channels-last model's images travel as views in their memory's order."""
    if all(parameter.is_contiguous() for parameter in model.parameters()):
        return Tensor.contiguous, Tensor.contiguous
    return (lambda x: x.permute(0, 2, 3, 1).contiguous()), (lambda x: x.permute(0, 3, 1, 2))


def language_model(m: nn.ModuleDict) -> Cut:
    net = m["net"]
    tokens, positions, norm, mask = net.tokens, net.positions, net.norm, net.mask
    early, late = net.layers[:-1], net.layers[-1:]

    def through(layers: nn.ModuleList, x: Tensor) -> Tensor:
        for layer in layers:
            x = layer(x, mask, is_causal=True)
        return x

    def input_and_target(ids: Tensor) -> Batch:
        return ids[:, :-1], ids[:, 1:].masked_fill(ids[:, 1:] % 7 == 0, -100)

    first = Stage(lambda ids: through(early, tokens(ids) + positions).contiguous(), tokens, positions, early)
    second = Stage(lambda x: F.linear(norm(through(late, x)), tokens.weight), late, norm, tokens)
    return Cut((first, second), token_loss, input_and_target, max_gradient_norm=1.0)


def gpt2(m: nn.ModuleDict) -> Cut:
    net = m["net"]
    tokens, positions, early = net.tokens, net.positions, nn.Sequential(*net.blocks[:-1])
    first = Stage(lambda ids: early(tokens(ids) + positions(torch.arange(ids.shape[1]))), tokens, positions, early)
    return Cut((first, nn.Sequential(net.blocks[-1], net.norm, net.head)), token_loss)


CUTS = {
    cut.__name__: cut for cut in (dense_autoencoder, wide_autoencoder, skip_autoencoder, language_model, resnet18, gpt2)
}
SUMMED_LOSSES = {"dense_autoencoder"}
NOT_CHAINS = {
    "twin_models": "a schedule runs one chain of stages, and these are two models side by side",
    "shared_head": "a schedule runs one chain of stages, and here two branches take turns to feed the head",
}


def make_schedule(name: str, parts: dict[int, nn.Module], count: int, *args: Any, **kwargs: Any) -> Any:
    """A schedule for this rank's `parts` of `count` stages, by their indices."""
    # Imported only here, so that it adds to no other contender's memory.
    from torch.distributed import pipelining

    stages = [pipelining.PipelineStage(part, index, count, torch.device("cpu")) for index, part in parts.items()]
    return getattr(pipelining, f"Schedule{name}")(stages if len(stages) > 1 else stages[0], *args, **kwargs)


def keep_stage(job: Job, cut: Cut, rank: int, schedule_name: str, micro_batches: int) -> None:
    """Leaves the job with this rank's stage, and a step that returns the loss on the last rank.

    A schedule knows nothing of tied weights or clipping, so the ranks sum those gradients and norms themselves.
    """
    stage, (optimizer,) = cut.stages[rank], job.optimizers
    own, others = (set(cut.stages[index].parameters()) for index in (rank, 1 - rank))
    tied = [parameter for parameter in job.models.parameters() if parameter in own and parameter in others]
    counted = [parameter for parameter in stage.parameters() if rank == 0 or parameter not in others]
    for group in optimizer.param_groups:
        group["params"] = [parameter for parameter in group["params"] if parameter in own]
    schedule = make_schedule(schedule_name, {rank: stage}, 2, micro_batches, cut.loss, scale_grads=cut.loss_is_mean)
    # The step must not hold `cut`, which holds the other rank's weights.
    input_and_target, max_norm = cut.input_and_target, cut.max_gradient_norm
    scale = 1 / micro_batches if cut.loss_is_mean else 1

    def step(*batch: Tensor) -> Tensor:
        x, target = input_and_target(*batch)
        losses: list[Tensor] = []
        optimizer.zero_grad()
        if rank == 0:
            schedule.step(x)
        else:
            schedule.step(target=target, losses=losses, return_outputs=False)
        for parameter in tied:
            dist.all_reduce(parameter.grad)
        if max_norm is not None:
            squares = nn.utils.get_total_norm([parameter.grad for parameter in counted]).square()
            dist.all_reduce(squares)
            nn.utils.clip_grads_with_norm_(stage.parameters(), max_norm, squares.sqrt())
        optimizer.step()
        return scale * sum(losses, torch.zeros(())).detach()

    job.models, job.step = nn.ModuleDict({"stage": stage}), step
