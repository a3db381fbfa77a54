"""Flags of upstream's trainer and of Lightning 1.x that have no meaning here."""

import argparse
import logging

from openfold.errors import InputError

log = logging.getLogger(__name__)

# The run is the same without these, so it goes on after one line.
_NEEDLESS = {
    "replace_sampler_ddp use_distributed_sampler": "ranks always share out each global batch",
    "reload_dataloaders_every_n_epochs reload_dataloaders_every_epoch": (
        "samples are drawn afresh for every step"
    ),
    "flush_logs_every_n_steps": "metrics.jsonl is flushed at each logged step",
    "log_lr track_grad_norm": "metrics.jsonl always has the learning rate and the gradient norm",
    "log_performance log_gpu_memory": "metrics.jsonl always has speed and memory; see --profile",
    "script_modules": "--compile has replaced TorchScript",
    "profiler": "--profile writes a trace and the time of each module",
    "strategy plugins": "several --devices use DDP, and --deepspeed_config_path selects DeepSpeed",
    "logger": "metrics.jsonl is always written; add --tensorboard or --wandb",
    "terminate_on_nan detect_anomaly": (
        "non-finite steps are skipped and saved for `openfold replay`; "
        "--set guard.max_consecutive_skips=1 stops at the first"
    ),
    "checkpoint_callback enable_checkpointing": "see --checkpoint_every_n_steps",
    "progress_bar_refresh_rate enable_progress_bar process_position": (
        "the bar shows on a terminal, and --log_every_n_steps sets the lines of a log file"
    ),
    "enable_model_summary weights_summary": "config.json describes the network",
    "amp_backend amp_level": "--precision selects PyTorch's own mixed precision",
    "sync_batchnorm": "the network has no batch normalisation",
    "prepare_data_per_node move_metrics_to_cpu multiple_trainloader_mode": (
        "the trainer handles its data and metrics itself"
    ),
    "auto_select_gpus": "CUDA_VISIBLE_DEVICES chooses the GPUs, and --devices their number",
}
# Going on without these would give another run than the one that was asked for.
_REPLACED = {
    "default_root_dir weights_save_path": "the output_dir argument",
    "resume_from_checkpoint": "--resume_from_ckpt",
    "num_processes tpu_cores ipus": "--devices, with --accelerator cpu or gpu",
    "gradient_clip_algorithm": "--gradient_clip_val, which clips by norm",
    "check_val_every_n_epoch": "--val_check_interval, in steps",
    "limit_train_batches": "--train_epoch_len",
    "limit_val_batches limit_test_batches limit_predict_batches": "a smaller --val_alignment_dir",
    "overfit_batches": "--train_filter_path with a few chains",
    "fast_dev_run": "--max_steps 1",
    "min_epochs min_steps": "--patience",
    "max_time": "--max_steps, or SIGUSR1, which saves and stops",
    "auto_lr_find": "--learning_rate",
    "auto_scale_batch_size": "--batch_size; `openfold plan` says what fits",
    "stochastic_weight_avg": "--set ema.decay=VALUE",
}


def _by_flag(table: dict[str, str]) -> dict[str, str]:
    return {flag: text for flags, text in table.items() for flag in flags.split()}


NEEDLESS, REPLACED = _by_flag(_NEEDLESS), _by_flag(_REPLACED)


def add_legacy_arguments(parser: argparse.ArgumentParser) -> None:
    for flag in NEEDLESS | REPLACED:
        takes = {"action": "store_const"} if flag == "log_lr" else {"nargs": "?"}
        parser.add_argument(f"--{flag}", const="", help=argparse.SUPPRESS, **takes)  # type: ignore[arg-type]


def answer_legacy_flags(args: argparse.Namespace) -> None:
    for flag, replacement in REPLACED.items():
        if getattr(args, flag) is not None:
            raise InputError(f"--{flag} is not supported. Use {replacement}.")
    for flag, reason in NEEDLESS.items():
        if getattr(args, flag) is not None:
            log.warning("--%s has no effect: %s.", flag, reason)
