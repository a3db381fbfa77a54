"""Training from Python, with one more loss: train_with_own_loss.py FOLDER WEIGHT DEVICES"""

import sys
from collections.abc import Mapping

from pytorch_lightning.callbacks import EarlyStopping
from pytorch_lightning.loggers import CSVLogger
from torch import Tensor

from openfold.training import Loss, example_data, plan_run, train


def step_error(out: Mapping, batch: Mapping) -> Tensor:
    """How far each sample's neighbouring Cα atoms are from 3.8 Å apart."""
    steps = out["final_atom_positions"][:, :, 1].diff(dim=1).norm(dim=-1)
    mask = batch["seq_mask"][:, 1:]
    return ((steps - 3.8).abs() * mask).sum(1) / mask.sum(1)


if __name__ == "__main__":  # each rank imports this file
    folder, weight, devices = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])
    length: dict = {"max_steps": 8, "val_check_interval": 4, "log_every_n_steps": 1}
    train(
        plan_run(example_data(), folder, preset="tiny", devices=devices, **length),
        extra_losses={"step_error": Loss(step_error, weight)},
        callbacks=[EarlyStopping("val/lddt_ca", mode="max", patience=3)],
        loggers=[CSVLogger(folder, name="csv")],
    )
