"""The schedule, the average, the loss scaler and the tallies, each on its own."""

import gc
import os
import weakref

import pytest
import torch
from openfold.utils.exponential_moving_average import ExponentialMovingAverage
from openfold.utils.lr_schedulers import AlphaFoldLRScheduler
from torch import nn

from openfold.config import model_config
from openfold.training.optimizers.adam import squared_norm
from openfold.training.optimizers.ema import WeightAverage
from openfold.training.optimizers.loss_scale import LossScaler
from openfold.training.optimizers.schedule import Schedule
from openfold.training.ranks.cluster import Placement
from openfold.training.ranks.group import joined
from openfold.training.tally import Tally, as_totals, sum_samples


def test_alphafolds_schedule():
    schedule = Schedule.from_config(model_config("initial_training").optimizer)
    expected = {0: 1e-6, 499: 5e-4, 999: 1e-3, 49_999: 1e-3, 50_000: 9.5e-4, 100_000: 9.025e-4}
    assert {n: schedule.rate(n) for n in expected} == pytest.approx(expected)


def test_upstreams_scheduler():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=5)
    steps = {"warmup_no_steps": 2, "start_decay_after_n_steps": 3, "decay_every_n_steps": 2}
    scheduler = AlphaFoldLRScheduler(optimizer, max_lr=1, decay_factor=0.5, **steps)
    rates = []
    for _ in range(7):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert rates == [0, 0.5, 1, 1, 0.5, 0.5, 0.25]


def test_the_average_follows_trained_weights_and_shares_frozen_ones():
    model = nn.Linear(2, 2)
    model.bias.requires_grad_(False)
    start = model.weight.detach().clone()
    ours, upstreams = WeightAverage(model, 0.9), ExponentialMovingAverage(model, 0.9)
    model.weight.data += 1
    ours.update()
    upstreams.update(model)
    for average in (ours, upstreams):
        torch.testing.assert_close(average.state_dict()["params"]["weight"], start + 0.1)
    assert ours.model.bias is model.bias
    assert model.weight.requires_grad and model.training and not ours.model.training


def scales(events, precision="16", **changes):
    settings = model_config("tiny").loss_scaler
    settings.update({"initial_scale": 8.0, "loss_scale_window": 2, "min_loss_scale": 2.0} | changes)
    scaler, seen = LossScaler(settings, precision), []
    for event in events:
        resumed = LossScaler(settings, precision)
        resumed.load_state_dict(scaler.state_dict())
        scaler = resumed
        scaler.record_overflow() if event == "x" else scaler.record_update()
        seen.append(scaler.scale)
    return seen


def test_the_loss_scale_honours_window_hysteresis_and_minimum():
    assert scales("....") == [8, 16, 16, 32]
    assert scales("xxxx") == [8, 4, 2, 2]
    assert scales("x.x..x") == [8, 8, 4, 4, 8, 8]
    assert scales("xx", hysteresis=1) == [4, 2]
    assert scales("xxx..", dynamic=False) == [8] * 5
    assert scales("xxx..", precision="bf16") == [1] * 5


def add(tally, values, weights=None):
    tally.add(as_totals(values, sum_samples(values, weights).flatten().tolist()))


@pytest.mark.parametrize("batch_size", [1, 10_000])
def test_the_epoch_mean_of_10000_bf16_ones_is_exactly_1(batch_size):
    tally, ones = Tally(), {"loss": torch.ones(batch_size, dtype=torch.bfloat16)}
    for _ in range(10_000 // batch_size):
        add(tally, ones)
    assert tally.totals == {"loss": (10_000, 10_000)}
    assert tally.means() == {"loss": 1}


def test_means_weigh_samples_and_leave_out_fillers_and_nans():
    tally = Tally()
    add(tally, {"x": torch.tensor([1.0, 2.0, torch.nan, 50.0])}, torch.tensor([1.0, 1, 1, 0]))
    add(tally, {"x": torch.tensor([6.0])})
    assert tally.take_means() == {"x": 3}
    assert tally.means() == {}


def test_the_norm_of_a_large_shard_is_accurate():
    shard = torch.full((20_000_000,), 0.1)
    assert squared_norm([shard]).item() == pytest.approx(200_000, rel=1e-4)


def test_the_process_group_outlives_the_network_that_used_it(monkeypatch):
    """If DDP's reducer closes the group, one rank in about ten hangs at the end of a short run."""
    monkeypatch.setattr(os, "environ", os.environ.copy())
    with joined(Placement(), torch.device("cpu"), 60, even_alone=True):
        group = weakref.ref(torch.distributed.group.WORLD)
        network = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
    del network
    gc.collect()
    assert group() is not None
