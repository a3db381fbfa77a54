"""Clipping each sample's gradient before the mean is taken (supplement, section 1.11.3)."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from openfold.execution.sharding.group import ShardGroup
from openfold.features import Batch
from openfold.training.objective import Objective, SampleValues
from openfold.training.optimizers.adam import squared_norm


class _WithGradient(torch.autograd.Function):
    """A loss whose gradient is known already, as one flat tensor."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradient: Tensor, *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        ctx.shapes = [p.shape for p in parameters]
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        parts = ctx.saved_tensors[0].split([shape.numel() for shape in ctx.shapes])
        return None, None, *((x * d_loss).view(s) for x, s in zip(parts, ctx.shapes, strict=True))


class ClippedPerSample(nn.Module):
    """Stands in for the objective. Its backward gives the mean of the clipped gradients.

    They are taken inside `forward`, where DDP and ZeRO do not see them, so every strategy averages
    the result as it would any other.
    """

    def __init__(self, objective: Objective, clip_norm: float, shards: ShardGroup) -> None:
        super().__init__()
        self.objective, self._clip_norm, self._shards = objective, clip_norm, shards

    def forward(self, batch: Batch, loss_scale: float) -> tuple[Tensor, SampleValues]:
        trained = [p for p in self.objective.parameters() if p.requires_grad]
        count, total, found = len(batch["aatype"]), None, []
        for index in range(count):
            sample = {name: x[index : index + 1] for name, x in batch.items()}
            loss, values = self.objective(sample)
            gradient = self._gradient(loss, trained, loss_scale)
            norm = squared_norm([gradient]).sqrt().float()
            # What is not finite stays so, for the guard to find.
            gradient *= (self._clip_norm / (norm + 1e-6)).clamp(max=1) / count
            total = gradient if total is None else total.add_(gradient)
            found.append(values | {"sample_grad_norm": norm[None]})
            del gradient
        values = {name: torch.cat([each[name] for each in found]) for name in found[0]}
        return _WithGradient.apply(values["loss"].mean(), total, *trained), values

    def _gradient(self, loss: Tensor, trained: list[nn.Parameter], loss_scale: float) -> Tensor:
        parts = torch.autograd.grad(loss * loss_scale, trained, materialize_grads=True)
        gradient = torch.cat([part.flatten() for part in parts])
        del parts
        if self._shards.size > 1:
            dist.all_reduce(gradient, group=self._shards.process_group)
        return gradient.div_(loss_scale * self._shards.size)
