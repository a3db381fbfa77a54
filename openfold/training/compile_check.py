"""Comparing a run's first compiled steps with eager ones, on the device that it trains on."""

import logging
import math
from dataclasses import replace

import torch
from torch import Tensor

from openfold.features import Batch
from openfold.ops.checking import describe_error
from openfold.ops.policy import ExecutionPolicy, set_policy
from openfold.training.objective import Objective, seed_device

log = logging.getLogger(__name__)

# CUDA graphs warm up in the first call, record in the second and replay in the third.
CHECKED_STEPS = 3
# The share by which the loss and the gradient may differ. A compiler rounds in other places.
TOLERANCE = {"32": (1e-3, 0.02), "16": (0.01, 0.1), "bf16": (0.03, 0.3)}


class CompileCheck:
    """It leaves no trace in the run, so each rank can check and fall back by itself."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._left = CHECKED_STEPS

    def before_step(self, batch: Batch, seed: int, loss_scale: float) -> None:
        policy = self._objective.policy
        if not (policy.compile and self._left):
            return
        eager = replace(policy, compile=False)
        expected = self._loss_and_gradient(eager, batch, seed, loss_scale)
        if not all(part.isfinite().all() for part in expected):  # fp16 is finding its scale
            set_policy(self._objective, policy)
            return
        try:
            found = self._loss_and_gradient(policy, batch, seed, loss_scale)
            fault = _difference(found, expected, TOLERANCE[policy.precision])
        except Exception as error:  # compilers raise all kinds, and the eager step has just run
            fault = describe_error(error)
        self._left -= 1
        if fault:
            set_policy(self._objective, eager)
            log.warning(
                "Training goes on without --compile. Checked against an eager step, %s.", fault
            )
        elif not self._left:
            log.info("The first %d compiled steps agree with eager ones.", CHECKED_STEPS)

    def _loss_and_gradient(
        self, policy: ExecutionPolicy, batch: Batch, seed: int, loss_scale: float
    ) -> tuple[Tensor, Tensor]:
        """On the host, where they take none of the planned memory."""
        objective = self._objective
        set_policy(objective, policy)
        seed_device(seed, batch["aatype"].device)
        buffers = [(x, x.clone()) for x in objective.buffers()]  # such as running statistics
        try:
            loss = objective(batch)[0]
            trained = [p for p in objective.parameters() if p.requires_grad]
            parts = torch.autograd.grad(loss * loss_scale, trained, materialize_grads=True)
        finally:
            for buffer, before in buffers:
                buffer.copy_(before)
        return loss.detach().cpu(), torch.cat([part.cpu().flatten() for part in parts])


def _difference(
    found: tuple[Tensor, Tensor], expected: tuple[Tensor, Tensor], limits: tuple[float, float]
) -> str | None:
    for name, result, truth, limit in zip(
        ("loss", "gradient"), found, expected, limits, strict=True
    ):
        error, size = (float(x.norm(dtype=torch.float64)) for x in (result - truth, truth))
        if not error <= limit * size:  # NaN fails too
            share = error / size if size else math.inf
            return f"its {name} is off by {share:.2g} of its size"
    return None
