from dataclasses import replace

import pytest
import torch

from openfold.execution.kernels.whole import kernel
from openfold.memory.synthetic import Shape, synthetic_batch
from openfold.model.model import AlphaFold
from openfold.ops.policy import set_policy
from openfold.training.objective import Objective
from openfold.training.optimizers.adam import FusedAdam
from tests.support import micro_config, randomize_


@pytest.fixture
def objective_and_batch():
    settings = {"globals.keep_intermediates": True, "globals.dropout": False}
    config = micro_config(overrides=settings | {"data.common.max_recycling_iters": 1})
    batch = synthetic_batch(config, Shape.largest(config, "train", 8), labels=True)
    return Objective(randomize_(AlphaFold(config)), config), batch


@pytest.mark.parametrize("blocks_per_ckpt", [None, 1, 2])
def test_recycles_and_recomputation_share_one_packing(
    blocks_per_ckpt, objective_and_batch, monkeypatch
):
    objective, batch = objective_and_batch
    set_policy(objective, replace(objective.policy, blocks_per_ckpt=blocks_per_ckpt))
    objective(batch)  # the checks pack weights of their own
    packed, pack = [], kernel.pack

    def noted(groups, dtype):
        packed.append(id(groups[0][0].weight))
        return pack(groups, dtype)

    monkeypatch.setattr(kernel, "pack", noted)
    # As on a GPU, the passes without gradients take the whole kernels too.
    monkeypatch.setattr(kernel, "triton_steps", lambda *_: ["none"])
    monkeypatch.setattr("openfold.execution.fusions.whole.steps_for", lambda *_: ())
    objective(batch)[0].backward()
    assert len(packed) == len(set(packed)) > 9


def test_the_next_forward_sees_what_fused_adam_did(objective_and_batch):
    objective, batch = objective_and_batch
    optimizer = FusedAdam(objective.parameters(), objective.model.config.optimizer)
    optimizer.set_rate(0.05)
    before = objective(batch)[0]
    before.backward()
    optimizer.step()
    after = objective(batch)[0]
    set_policy(objective, replace(objective.policy, backend="reference"))
    torch.testing.assert_close(after, objective(batch)[0], rtol=1e-4, atol=0)
    assert abs(after / before - 1) > 0.01
