"""What a run is asked to do, beyond the config. No torch here."""

import math
from dataclasses import dataclass
from pathlib import Path

from ml_collections import ConfigDict

from openfold.memory.layout import Layout
from openfold.training.planning.deepspeed_config import DeepSpeedConfig


@dataclass(frozen=True)
class Setup:
    """The resolved settings and how they are spread over devices: all that memory depends on."""

    config: ConfigDict
    device_type: str = "cpu"
    devices: int = 1  # ranks on each node
    num_nodes: int = 1
    accumulation: int = 1
    deepspeed: DeepSpeedConfig | None = None
    memory_budget: int | None = None
    keep_checkpointing: bool = False  # the user chose it, so the memory budget must not
    sample_shards: int = 1  # ranks that hold one sample

    @property
    def world_size(self) -> int:
        return self.devices * self.num_nodes

    @property
    def batch_size(self) -> int:
        return self.config.data.data_module.data_loaders.batch_size

    @property
    def global_batch_size(self) -> int:
        return self.batch_size * self.accumulation * self.world_size // self.sample_shards

    @property
    def zero_stage(self) -> int:
        return self.deepspeed.stage if self.deepspeed else 0

    @property
    def offload_optimizer(self) -> bool:
        return self.deepspeed is not None and self.deepspeed.offload_optimizer

    @property
    def layout(self) -> Layout:
        zero = self.deepspeed if self.zero_stage else None
        return Layout(
            world_size=self.world_size,
            local_ranks=self.devices,
            accumulation=self.accumulation,
            zero_stage=self.zero_stage,
            offload_optimizer=self.offload_optimizer,
            bucket_elements=zero.bucket_elements * zero.bucket_count if zero else None,
            sample_shards=self.sample_shards,
        )


@dataclass(frozen=True)
class RunOptions:
    """Length, validation, checkpoints and logging. The names are those of the flags."""

    output_dir: Path
    seed: int = 0
    train_epoch_len: int = 10_000
    max_epochs: int | None = None
    max_steps: int | None = None
    val_check_interval: int | None = None
    num_sanity_val_steps: int = 0
    early_stopping: bool = False
    min_delta: float = 0.0
    patience: int = 3
    checkpoint_every_n_steps: int | None = None
    checkpoint_every_n_minutes: float = 30.0
    checkpoint_every_epoch: bool = False
    checkpoint_best_val: bool = True
    log_every_n_steps: int = 25
    tensorboard: bool = False
    wandb: bool = False
    experiment_name: str | None = None
    wandb_id: str | None = None
    wandb_project: str | None = None
    wandb_entity: str | None = None
    profile: bool = False
    deterministic: bool = False
    rank_timeout: float = 1800.0
    best_metric: str | None = None  # None is lddt_ca
    keep_best_checkpoints: int | None = None
    keep_last_checkpoints: int | None = None

    def steps_per_epoch(self, global_batch_size: int) -> int:
        return math.ceil(self.train_epoch_len / global_batch_size)

    def last_step(self, global_batch_size: int) -> int:
        """`max_steps` alone lifts the default limit of one epoch."""
        if self.max_epochs is None and self.max_steps is not None:
            return self.max_steps
        by_epochs = (self.max_epochs or 1) * self.steps_per_epoch(global_batch_size)
        return by_epochs if self.max_steps is None else min(by_epochs, self.max_steps)
