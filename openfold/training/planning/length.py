"""A run that is too short for its warm-up, or for its average of the weights."""

import logging
from dataclasses import replace

from openfold.training.optimizers.schedule import Schedule
from openfold.training.planning.options import RunOptions, Setup

log = logging.getLogger(__name__)


def say_if_too_short(setup: Setup, options: RunOptions) -> None:
    config, last = setup.config, options.last_step(setup.global_batch_size)
    if last == 0:
        return
    schedule = replace(Schedule.from_config(config.optimizer, last), peak=1.0)
    if last < schedule.warmup_steps:
        log.warning(
            "This run ends inside its warm-up: at step %d (%s samples) of optimizer.warmup_steps "
            "%d, with %.3g%% of the learning rate. Raise --max_steps or shorten the warm-up.",
            *(last, f"{last * setup.global_batch_size:,}", schedule.warmup_steps),
            100 * schedule.rate(last - 1),
        )
    if (unchanged := config.ema.decay**last) > 0.5:
        log.warning(
            "After its %d step(s), the averaged weights that this run validates and writes are "
            "still %.4g%% the starting ones. Lower ema.decay (%g) for so short a run.",
            *(last, 100 * unchanged, config.ema.decay),
        )
