"""Training as a textbook writes it, sharing no code with openfold.training."""

import pytest
import torch

from openfold.data.expand import expand
from openfold.data.loading.chain_set import ChainSet
from openfold.data.loading.loaders import train_loader
from openfold.data.sources import DataSource
from openfold.features import select_pass
from openfold.losses.total import AlphaFoldLoss
from openfold.model.model import AlphaFold
from openfold.resources import EXAMPLE_MAX_TEMPLATE_DATE
from openfold.weights.loading import load_weights_
from tests.support import micro_config
from tests.training.jobs import SETTINGS, learned_state, positionals, relative_error


def global_batches(config, seed, count):
    source = DataSource("train", *positionals(None)[:3], EXAMPLE_MAX_TEMPLATE_DATE)
    batches = iter(train_loader(ChainSet(source, config), None, config, seed))
    return [expand(next(batches), config) for _ in range(count)]


def plain_training(weights, settings, *, steps, seed, batch_size=2, leave_out=()):
    """The state that a checkpoint should hold, and the loss and gradient norm of each update."""
    batch_setting = {"data.data_module.data_loaders.batch_size": batch_size}
    config = micro_config(overrides=SETTINGS | settings | batch_setting)
    model, loss_function = AlphaFold(config).train(), AlphaFoldLoss(config.loss)
    load_weights_(model, weights)
    parameters = dict(model.named_parameters())
    adam = torch.optim.Adam(parameters.values(), config.optimizer.learning_rate, eps=1e-5)
    warmup = torch.optim.lr_scheduler.LambdaLR(adam, lambda n: min(1, (n + 1) / 3))
    start = {name: p.detach().clone() for name, p in parameters.items()}
    ema, decay = dict(start), config.ema.decay
    log = {"train/loss": [], "train/grad_norm": []}
    batches = global_batches(config, seed, steps)
    for step, batch in enumerate(batches, start=1):
        if step in leave_out:
            continue
        for parameter in parameters.values():
            parameter.grad = torch.zeros_like(parameter)
        loss = loss_function(model(batch), select_pass(batch, -1))
        loss.backward()
        limit = config.optimizer.clip_norm or float("inf")
        norm = torch.nn.utils.clip_grad_norm_(parameters.values(), limit)
        adam.step()
        warmup.step()
        ema = {n: decay * ema[n] + (1 - decay) * p.detach() for n, p in parameters.items()}
        log["train/loss"].append(loss.item())
        log["train/grad_norm"].append(norm.item())
    moments = {
        key: {name: adam.state[p][key] for name, p in parameters.items()}
        for key in ("exp_avg", "exp_avg_sq")
    }
    state = {"weights": model.state_dict(), "ema": ema, **moments}
    return {"state": state, "start": start, "log": log, "batches": batches}


def assert_matches(run, expected):
    found = learned_state(run.checkpoint())
    for part, tensors in expected["state"].items():
        origin = expected["start"] if part in ("weights", "ema") else None
        # The update is small beside the weights, so their rounding shows in it.
        assert relative_error(found[part], tensors, origin) < (2e-3 if origin else 1e-4), part
    for name, values in expected["log"].items():
        assert run.column(name) == pytest.approx(values, rel=1e-4), name
