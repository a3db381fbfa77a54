"""What a script passes to `train`. It is here so that other ranks can import it."""

import json
import os

import pytorch_lightning as pl
import torch

from openfold.model.model import AlphaFold
from openfold.training import example_data, plan_run
from tests.training.jobs import SETTINGS


def plan(folder, *, validate=False, settings=None, **options):
    data = example_data()
    fixed = {"preset": "tiny", "accelerator": "cpu", "log_every_n_steps": 1}
    settings = SETTINGS | {"globals.precision": "32"} | (settings or {})
    return plan_run(data if validate else data.train, folder, settings=settings, **fixed | options)


def size(out, batch):
    return out["single"].square().mean((1, 2))


def sgd(model):
    """Two groups, with state that starts at the first step."""
    norms, others = ([p for p in model.parameters() if (p.ndim == 1) == flat] for flat in (1, 0))
    return torch.optim.SGD([{"params": others}, {"params": norms, "lr": 0.01}], 0.1, momentum=0.9)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-5, amsgrad=True)


class Scaled(AlphaFold):
    """With a parameter and a running statistic of its own."""

    def __init__(self, config):
        super().__init__(config)
        self.gain = torch.nn.Parameter(torch.rand(()) + 1)
        self.register_buffer("steps_seen", torch.zeros(()))

    def forward(self, batch):
        self.steps_seen += self.training
        return super().forward(batch | {"msa_feat": self.gain * batch["msa_feat"]})


class Witness(pl.Callback):
    """Writes what each rank's trainer says, logs a value that differs by rank, and may stop."""

    def __init__(self, folder, stop_at=None):
        self.folder, self.stop_at, self.count = folder, stop_at, 0

    def note(self, hook, trainer, **more):
        line = {"hook": hook, "step": trainer.global_step, "epoch": trainer.current_epoch} | more
        line |= {name: float(value) for name, value in trainer.callback_metrics.items()}
        with open(self.folder / f"witness.{trainer.global_rank}", "a") as stream:
            print(json.dumps(line), file=stream)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        assert optimizer is trainer.optimizers[0]
        grads = [p.grad for p in module.parameters() if p.grad is not None]
        self.norm = torch.nn.utils.get_total_norm(grads).item()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.count += 1
        module.log("rank", float(trainer.global_rank), sync_dist=True)
        module.log("count", float(self.count), on_step=False, on_epoch=True, batch_size=1)
        self.note("batch", trainer, index=batch_idx, loss=outputs["loss"].item(), norm=self.norm)
        if trainer.global_step == self.stop_at and trainer.global_rank == trainer.world_size - 1:
            trainer.should_stop = True

    def on_validation_end(self, trainer, module):
        self.note("validation", trainer)

    def on_train_epoch_end(self, trainer, module):
        self.note("epoch", trainer)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]

    def lines(self, hook, rank=0):
        text = (self.folder / f"witness.{rank}").read_text()
        return [line for line in map(json.loads, text.splitlines()) if line["hook"] == hook]


class Signal(pl.Callback):
    def __init__(self, number):
        self.number = number

    def on_validation_start(self, trainer, module):
        os.kill(os.getpid(), self.number)
