"""`optimizer.clip_per_sample`: the mean of the samples' clipped gradients, under every strategy."""

import pytest
import torch

from openfold.execution.sharding.group import ALONE
from openfold.features import pad_and_stack
from openfold.model.model import AlphaFold
from openfold.training.objective import Objective
from openfold.training.optimizers.clipping import ClippedPerSample
from tests.data.made_up_chains import batch_of, made_up_chain
from tests.support import micro_config, randomize_
from tests.training.jobs import relative_error, train, train_with

pytestmark = pytest.mark.slow


def flat_gradient(model, loss):
    model.zero_grad()
    loss.backward()
    found = (torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters())
    return torch.cat([x.flatten() for x in found])


def test_only_the_samples_above_the_limit_shrink_and_an_overflow_is_not_clipped_away():
    config = micro_config(overrides={"globals.dropout": False})
    objective = Objective(randomize_(AlphaFold(config)), config)
    batches = [batch_of([made_up_chain(n, 5, 1, n)], config, passes=1) for n in (6, 12)]
    each = torch.stack([flat_gradient(objective, objective(batch)[0]) for batch in batches])
    norms = each.norm(dim=1)
    limit = norms.mean().item()
    assert norms.min() < 0.95 * limit
    batch = pad_and_stack([{name: x[0] for name, x in batch.items()} for batch in batches])
    clipped = ClippedPerSample(objective, limit, ALONE)
    loss, values = clipped(batch, 64.0)
    expected = (each * (limit / norms).clamp(max=1)[:, None]).mean(0)
    assert (flat_gradient(objective, 3 * loss) / 3 - expected).norm() < 1e-4 * expected.norm()
    torch.testing.assert_close(values["sample_grad_norm"], norms, rtol=1e-4, atol=0)
    assert not flat_gradient(objective, clipped(batch, 1e38)[0]).isfinite().all()


def test_every_strategy_makes_the_same_update(tmp_path, from_start):
    flags = [*from_start, "--max_steps", 1]
    settings = {"globals.dropout": False, "data.common.max_recycling_iters": 0}
    of_the_mean = train(tmp_path / "mean", *flags, "--batch_size", 2, settings=settings)
    settings["optimizer.clip_per_sample"] = True
    alone = train(tmp_path / "alone", *flags, "--batch_size", 2, settings=settings)
    others = [train(tmp_path / "twice", *flags, "--accumulate_grad_batches", 2, settings=settings)]
    for name in ("ddp", "zero2"):
        others.append(train_with(name, tmp_path / name, *flags, settings=settings).wait())
    expected = alone.checkpoint()["adam"]["exp_avg"]
    for run in others:
        assert relative_error(run.checkpoint()["adam"]["exp_avg"], expected) < 1e-4
    assert relative_error(of_the_mean.checkpoint()["adam"]["exp_avg"], expected) > 0.05
    assert alone.column("train/grad_norm")[0] < 0.1 < alone.column("train/sample_grad_norm")[0]
