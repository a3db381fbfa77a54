"""A DeepSpeed JSON file as its author meant it. No torch here.

Precision, optimizer, schedule, clipping and batch size become our own settings, so that they mean
the same under every strategy. The engine gets what is left. Any other key is refused.
"""

import difflib
import fnmatch
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from openfold.allowed import MOST_WHOLE, shown
from openfold.errors import InputError
from openfold.files import read_json
from openfold.settings.limits import MAX_FILE_BYTES, check_depth, check_size
from openfold.settings.overrides import checked_values, naming
from openfold.settings.rules import declared_rules

BATCH_SIZE = "data.data_module.data_loaders.batch_size"
DEFAULT_BUCKET_ELEMENTS = 500_000_000  # DeepSpeed's

_ENGINE_KEYS = [
    "steps_per_print",
    "wall_clock_breakdown",
    "memory_breakdown",
    "dump_state",
    "comms_logger",
    "flops_profiler",
    "prescale_gradients",
    "gradient_predivide_factor",
    "communication_data_type",
    "tensorboard",
    "csv_monitor",
]
_ZERO_KEYS = [
    "stage",
    "contiguous_gradients",
    "overlap_comm",
    "reduce_scatter",
    "reduce_bucket_size",
    "allgather_partitions",
    "allgather_bucket_size",
    "round_robin_gradients",
    "offload_optimizer",
    "ignore_unused_parameters",
    "use_multi_rank_bucket_allreduce",
]
_OWN_OPTIMIZERS = "DeepSpeed's own optimizers are not used; Adam is always PyTorch's fused Adam"
_NEEDLESS = {
    "activation_checkpointing": "it configures DeepSpeed's own checkpoint function, while the "
    "model recomputes and offloads by itself, as much as --memory_budget requires",
    "zero_allow_untested_optimizer": _OWN_OPTIMIZERS,
    "zero_force_ds_cpu_optimizer": _OWN_OPTIMIZERS,
    "optimizer.params.torch_adam": _OWN_OPTIMIZERS,
    "fp16.auto_cast": "inputs stay fp32, so that coordinates are never rounded",
    "bf16.check_grad_overflow": "gradients are always checked",
    "zero_optimization.stage3_*": "it belongs to stage 3",
    "zero_optimization.sub_group_size": "it belongs to stage 3",
    "zero_optimization.load_from_fp32_weights": "checkpoints always hold fp32 weights",
    "zero_optimization.elastic_checkpoint": "checkpoints always fit any number of ranks",
}
_SCALER_KEYS = ("loss_scale_window", "min_loss_scale", "hysteresis")
_ADAM_KEYS = {"lr": "learning_rate", "eps": "eps", "weight_decay": "weight_decay"}
_ADAM_ALWAYS = {"adam_w_mode": True, "bias_correction": True, "amsgrad": False}
_RATES = ("warmup_min_lr", "warmup_max_lr")
# The shape of each scheduler's decay, and its parameters beside those that they all have.
_SCHEDULERS = {
    "WarmupLR": ("steps", _RATES),
    "WarmupDecayLR": ("linear", (*_RATES, "total_num_steps")),
    "WarmupCosineLR": ("cosine", ("warmup_min_ratio", "cos_min_ratio", "total_num_steps")),
}
_WARMUP_KEYS = ("warmup_num_steps", "warmup_type", "last_batch_iteration")
_AUTOCAST_DTYPES = {"bfloat16": "bf16", "bf16": "bf16", "float16": "16", "fp16": "16", "half": "16"}
_RATE = "optimizer.learning_rate"
_MOST_KEYS = 200  # in one object


@dataclass
class DeepSpeedConfig:
    path: Path
    engine: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # our dotted key -> value
    origins: dict[str, str] = field(default_factory=dict)  # our dotted key -> the file's key
    disabled_precisions: set[str] = field(default_factory=set)
    global_batch_size: int | None = None
    accumulation: int | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def stage(self) -> int:
        return int(self.engine["zero_optimization"].get("stage", 0))

    @property
    def offload_optimizer(self) -> bool:
        return "offload_optimizer" in self.engine["zero_optimization"]

    @property
    def bucket_elements(self) -> int:
        return self.engine["zero_optimization"].get("reduce_bucket_size", DEFAULT_BUCKET_ELEMENTS)

    @property
    def bucket_count(self) -> int:
        return 2 if self.engine["zero_optimization"].get("overlap_comm") else 1

    @property
    def description(self) -> str:
        return f"DeepSpeed ZeRO-{self.stage}" + " with optimizer offload" * self.offload_optimizer

    def for_engine(self, batch_size: int, accumulation: int, parameters: int) -> dict[str, Any]:
        # The engine allocates the whole bucket, however small the model.
        bucket = {"reduce_bucket_size": min(self.bucket_elements, parameters)}
        return self.engine | {
            "zero_optimization": self.engine["zero_optimization"] | bucket,
            "train_micro_batch_size_per_gpu": batch_size,
            "gradient_accumulation_steps": accumulation,
            "gradient_clipping": 0.0,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }


def read_deepspeed_config(path: Path) -> DeepSpeedConfig:
    document = read_json(path, max_bytes=MAX_FILE_BYTES, unique_keys=True)
    with naming(path):
        check_depth(document)
    result = _Translation(path).run(document)
    with naming(path):
        check_size("accumulate_grad_batches", result.accumulation, "gradient_accumulation_steps")
        checked_values(result.settings, declared_rules())
    return result


class _Translation:
    def __init__(self, path: Path) -> None:
        self.result = DeepSpeedConfig(path)

    def run(self, document: Any) -> DeepSpeedConfig:
        readers = {
            "bf16": self.bf16,
            "bfloat16": self.bf16,
            "fp16": self.fp16,
            "amp": self.amp,
            "torch_autocast": self.torch_autocast,
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
            "zero_optimization": self.zero,
        }
        counts = ("train_batch_size", "gradient_accumulation_steps")
        plain = ("gradient_clipping", "train_micro_batch_size_per_gpu")
        known = [*readers, *counts, *plain, *_ENGINE_KEYS]
        top = self.block("", document, known)
        top.setdefault("zero_optimization", {})
        if top.get("bf16", top.get("bfloat16")) != top.get("bfloat16", top.get("bf16")):
            self.refuse("bf16 and its old name, bfloat16, disagree. Keep one of them.")
        # The scheduler comes last, since its rates may be relative to the optimizer's.
        for key, value in sorted(top.items(), key=lambda item: item[0] == "scheduler"):
            if key in readers:
                readers[key](key, value)
            elif key == "gradient_clipping":
                self.set("optimizer.clip_norm", None if value == 0 else value, key)
            elif key == "train_micro_batch_size_per_gpu":
                self.set(BATCH_SIZE, self.count(key, value), key)
            elif key in _ENGINE_KEYS:
                self.result.engine[key] = value
        self.result.global_batch_size, self.result.accumulation = (
            self.count(key, top[key]) if key in top else None for key in counts
        )
        unused = sorted(self.result.engine.keys() & set(_ENGINE_KEYS))
        if self.result.stage == 0:
            without = f", without {', '.join(unused)}" if unused else ""
            self.note(f"ZeRO stage 0 is plain data parallelism, so it runs as DDP{without}.")
        return self.result

    def bf16(self, key: str, value: Any) -> None:
        if key == "bfloat16":
            self.note("bfloat16 is the old name of bf16, and is read as that.")
        self.precision(key, self.block(key, value, ["enabled"]), "bf16")

    def fp16(self, key: str, value: Any) -> None:
        block = self.block(
            key, value, ["enabled", "loss_scale", "initial_scale_power", *_SCALER_KEYS]
        )
        self.precision(key, block, "16")
        for name in block.keys() & _SCALER_KEYS:
            self.set(f"loss_scaler.{name}", block[name], f"fp16.{name}")
        if block.get("loss_scale", 0) != 0:
            self.set("loss_scaler.dynamic", False, "fp16.loss_scale")
            self.set("loss_scaler.initial_scale", block["loss_scale"], "fp16.loss_scale")
        elif "initial_scale_power" in block:
            origin = "fp16.initial_scale_power"
            power = self.count(origin, block["initial_scale_power"], least=0)
            self.set("loss_scaler.initial_scale", 2.0 ** min(power, 127), origin)

    def torch_autocast(self, key: str, value: Any) -> None:
        block = self.block(key, value, ["enabled", "dtype"])
        if block.get("enabled"):
            dtype = block.get("dtype", "float16")
            precision = _AUTOCAST_DTYPES.get(str(dtype).lower().removeprefix("torch."))
            if precision is None:
                self.refuse(f"{key}.dtype is {shown(dtype)}; it must be bfloat16 or float16.")
            self.precision(key, block, precision)

    def precision(self, key: str, block: dict[str, Any], precision: str) -> None:
        if self.switch(f"{key}.enabled", block.get("enabled", False)):
            self.set("globals.precision", precision, f"{key}.enabled")
            self.note(f"{key} is applied as mixed precision; parameters and inputs stay fp32.")
        elif "enabled" in block:
            self.result.disabled_precisions.add(precision)

    def amp(self, key: str, value: Any) -> None:
        if not isinstance(value, dict) or value.get("enabled"):
            self.refuse("amp (NVIDIA Apex) is not supported. Remove it and pass --precision 16.")
        self.note("amp is disabled, and is dropped because DeepSpeed no longer accepts the key.")

    def optimizer(self, key: str, value: Any) -> None:
        block = self.block(key, value, ["type", "params"])
        if str(block.get("type")).lower() not in ("adam", "adamw"):
            self.refuse(
                f"optimizer.type is {shown(block.get('type'))}; it must be Adam or AdamW. For "
                "Muon, remove the block and pass --set optimizer.name=muon."
            )
        self.set("optimizer.name", "adam", "optimizer.type")
        known = [*_ADAM_KEYS, *_ADAM_ALWAYS, "betas"]
        params = self.block("optimizer.params", block.get("params", {}), known)
        for name in params.keys() & _ADAM_ALWAYS:
            if params[name] != _ADAM_ALWAYS[name] and (
                name != "adam_w_mode" or params.get("weight_decay")
            ):
                self.refuse(f"optimizer.params.{name} cannot be changed: {_OWN_OPTIMIZERS}W.")
        for name in params.keys() & _ADAM_KEYS:
            self.set(f"optimizer.{_ADAM_KEYS[name]}", params[name], f"optimizer.params.{name}")
        if "betas" in params:
            if not isinstance(params["betas"], list) or len(params["betas"]) != 2:
                self.refuse("optimizer.params.betas must be a list of two numbers.")
            for name, beta in zip(("beta1", "beta2"), params["betas"], strict=True):
                self.set(f"optimizer.{name}", beta, "optimizer.params.betas")
        if "lr" in params:
            self.note(f"the optimizer's lr, {params['lr']}, is the peak of the schedule.")

    def scheduler(self, key: str, value: Any) -> None:
        block = self.block(key, value, ["type", "params"])
        kind = block.get("type")
        if not isinstance(kind, str) or kind not in _SCHEDULERS:
            self.refuse(
                f"scheduler.type is {shown(kind)}; it must be one of {', '.join(_SCHEDULERS)}. Or "
                "remove it, and set optimizer.warmup_steps and optimizer.decay_shape with --set."
            )
        shape, own = _SCHEDULERS[kind]
        params = self.block("scheduler.params", block.get("params", {}), [*_WARMUP_KEYS, *own])
        if params.get("last_batch_iteration", -1) != -1:
            self.refuse("last_batch_iteration must be -1. A resumed run finds its own place.")
        self.set("optimizer.decay_shape", shape, "scheduler.type")
        self.set("optimizer.warmup_shape", params.get("warmup_type", "log"), "warmup_type")
        if "warmup_num_steps" in params:
            steps = self.count("warmup_num_steps", params["warmup_num_steps"], least=0)
            shortest = 0 if shape == "steps" else 2  # DeepSpeed's decay starts no earlier
            self.set("optimizer.warmup_steps", max(steps, shortest), "warmup_num_steps")
        if "total_num_steps" in params:
            steps = self.count("total_num_steps", params["total_num_steps"])
            self.set("optimizer.total_steps", steps, "total_num_steps")
        self.scheduler_rates(shape, params)
        ending = "no decay"
        if shape != "steps":
            last = self.result.settings.get("optimizer.total_steps")
            ending = f"a {shape} decay until " + (f"step {last}" if last else "the run's last step")
        rise = "linear" if params.get("warmup_type") == "linear" else "logarithmic"
        self.note(f"{kind} is applied as a {rise} warm-up and {ending}.")

    def scheduler_rates(self, shape: str, params: dict[str, Any]) -> None:
        if shape == "cosine":
            first, last = params.get("warmup_min_ratio", 0), params.get("cos_min_ratio", 1e-4)
            self.set("optimizer.initial_share", first, "warmup_min_ratio")
            self.set("optimizer.final_share", last, "cos_min_ratio")
            return
        if "warmup_max_lr" in params:
            self.set(_RATE, params["warmup_max_lr"], "scheduler.params.warmup_max_lr")
        elif shape == "linear":
            self.note("without warmup_max_lr, the peak is the learning rate, not a fixed 0.001.")
        floor, peak, share = params.get("warmup_min_lr", 0), self.result.settings.get(_RATE), 0.0
        if floor != 0:
            rates: list[Any] = [floor, peak]
            if not ({*map(type, rates)} <= {int, float} and 0 < floor <= rates[1] < MOST_WHOLE):
                self.refuse("warmup_min_lr needs warmup_max_lr, and must be from 0 to that.")
            share = floor / peak
        self.set("optimizer.initial_share", share, "warmup_min_lr")
        if shape == "linear":
            self.set("optimizer.final_share", share, "warmup_min_lr")
        else:
            self.set("optimizer.decay_factor", 1.0, "scheduler.type")

    def zero(self, key: str, value: Any) -> None:
        if isinstance(value, dict) and value.get("stage") == 3:
            self.refuse(
                "ZeRO stage 3 is not supported. It shards the parameters, and AlphaFold's 93 "
                "million take 0.4 GB; the memory goes to activations. Use stage 2."
            )
        block = self.block(key, value, [*_ZERO_KEYS, "cpu_offload"])
        if block.get("stage", 0) not in (0, 1, 2):
            self.refuse(
                f"zero_optimization.stage is {shown(block['stage'])}; it must be 0, 1 or 2."
            )
        if self.switch("zero_optimization.cpu_offload", block.pop("cpu_offload", False)):
            given = block.setdefault("offload_optimizer", {})
            if isinstance(given, dict) and given.setdefault("device", "cpu") != "cpu":
                self.refuse("cpu_offload and offload_optimizer.device disagree. Keep one of them.")
            self.note("cpu_offload is the old name of offload_optimizer, and is read as that.")
        where = "zero_optimization.offload_optimizer"
        offload = self.block(where, block.pop("offload_optimizer", {}), ["device", "pin_memory"])
        if offload.get("device", "none") != "none":
            if offload["device"] != "cpu" or not block.get("stage"):
                self.refuse(f'{where} needs stage 1 or 2 and the device "cpu".')
            block["offload_optimizer"] = offload
        for name in block.keys() & {"reduce_bucket_size", "allgather_bucket_size"}:
            block[name] = self.count(f"{key}.{name}", block[name])
        self.result.engine[key] = block

    def block(self, where: str, value: Any, known: Collection[str]) -> dict[str, Any]:
        """An object with known keys only. "auto", as Hugging Face writes it, means not set."""
        if not isinstance(value, dict):
            self.refuse(f"{where or 'the file'} must hold a JSON object, not {shown(value)}.")
        if len(value) > _MOST_KEYS:
            self.refuse(f"{where or 'the file'} has more than the limit of {_MOST_KEYS} keys.")
        for key in sorted(value.keys() - set(known)):
            self.answer_unknown(f"{where}.{key[:120]}".lstrip("."), known)
        return {k: item for k, item in value.items() if k in known and item not in ("auto", None)}

    def answer_unknown(self, key: str, known: Collection[str]) -> None:
        for pattern, reason in _NEEDLESS.items():
            if fnmatch.fnmatchcase(key, pattern):
                self.note(f"{key} is not needed: {reason}.")
                return
        nearest = difflib.get_close_matches(key.rpartition(".")[2], known, n=1, cutoff=0.8)
        advice = f"Did you mean {nearest[0]}?" if nearest else "Remove it."
        self.refuse(f"{key} is not a supported key. {advice}")

    def count(self, where: str, value: Any, least: int = 1) -> int:
        if type(value) not in (int, float) or not (value >= least and value % 1 == 0):
            self.refuse(f"{where} must be a whole number of {least} or more, not {shown(value)}.")
        if value > MOST_WHOLE:
            self.refuse(f"{where} is {shown(value)}, beyond the limit of {MOST_WHOLE:,}.")
        return int(value)

    def switch(self, where: str, value: Any) -> bool:
        if not isinstance(value, bool):
            self.refuse(f"{where} must be true or false, not {shown(value)}.")
        return value

    def set(self, key: str, value: Any, origin: str) -> None:
        if key in self.result.settings and self.result.settings[key] != value:
            self.refuse(f"{self.result.origins[key]} and {origin} disagree. Keep one of them.")
        self.result.settings[key], self.result.origins[key] = value, origin

    def note(self, text: str) -> None:
        self.result.notes.append(f"{self.result.path}: {text}")

    def refuse(self, text: str) -> NoReturn:
        raise InputError(f"{self.result.path}: {text}")
