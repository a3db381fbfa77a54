"""The one table of upstream's import paths, and of our own names that have moved or retired.

Paths are written without `openfold.`. `finder.py` serves them.
"""

# A module that has no file -> the module that it is. With None, it holds only its `_NAMES`.
_UPSTREAM_MODULES = {
    "data.data_transforms": "compat.upstream.data_transforms",
    "data.mmcif_parsing": "compat.upstream.mmcif_parsing",
    "data.parsers": "compat.upstream.parsers",
    "utils": None,
    "utils.exponential_moving_average": "compat.upstream.exponential_moving_average",
    "utils.feats": "compat.upstream.feats",
    "utils.import_weights": "compat.upstream.import_weights",
    "utils.loss": "compat.upstream.loss",
    "utils.lr_schedulers": "compat.upstream.lr_schedulers",
    "utils.rigid_utils": None,
    "utils.superimposition": None,
    "utils.tensor_utils": "compat.upstream.tensor_utils",
    "utils.validation_metrics": "compat.upstream.validation_metrics",
}
_MOVED_MODULES = {
    "cli.align": "cli.data.align",
    "cli.align_inputs": "data.search.inputs",
    "cli.benchmark": "cli.checks.benchmark",
    "cli.check_data": "cli.data.check_data",
    "cli.convert": "cli.models.convert",
    "cli.data_options": "cli.flags.data",
    "cli.doctor": "cli.checks.doctor",
    "cli.download": "cli.data.download",
    "cli.evaluate": "cli.models.evaluate",
    "cli.options": "cli.flags.common",
    "cli.plan": "cli.checks.plan",
    "cli.predict": "cli.models.predict",
    "cli.prepare_data": "cli.data.prepare_data",
    "cli.relax": "cli.models.relax",
    "cli.replay": "cli.checks.replay",
    "cli.search_options": "cli.flags.search",
    "cli.train": "cli.models.train",
    "cli.train_legacy": "cli.flags.legacy",
    "cli.train_setup": "cli.flags.step",
    "inference.targets": "data.targets",
    "ops.arguments": "execution.kernels.arguments",
    "ops.autotune": "execution.kernels.autotune",
    "ops.backends": "compat.retired.backends",
    "ops.buffers": "execution.kernels.buffers",
    "ops.checkpointing": "compat.retired.checkpointing",
    "ops.layer_norm": "ops.portable.layer_norm",
    "ops.padding": "execution.padding",
    "ops.reference": "compat.retired.reference",
    "ops.selfcheck": "compat.retired.selfcheck",
    "ops.sublayers": "compat.retired.sublayers",
    "ops.tiled": None,
    "cli.train_rank": None,
    "cli.predict_setup": None,
    "training.run": None,
    "ops.tiled.attention": "execution.kernels.attention",
    "ops.tiled.attention_core": "ops.portable.attention_core",
    "ops.tiled.kernel": "execution.kernels.kernel",
    "ops.tiled.layers": "execution.kernels.layers",
    "ops.tiled.outer_product": "execution.kernels.outer_product",
    "ops.tiled.pointwise": "execution.kernels.pointwise",
    "ops.tiled.triangle": "execution.kernels.triangle",
    "training.checkpoints": "training.storage.checkpoints",
    "training.cluster": "training.ranks.cluster",
    "training.deepspeed_config": "training.planning.deepspeed_config",
    "training.ema": "training.optimizers.ema",
    "training.example": "training.planning.example",
    "training.hardware": "training.ranks.hardware",
    "training.journal": "training.storage.journal",
    "training.launch": "training.ranks.launch",
    "training.loss_scale": "training.optimizers.loss_scale",
    "training.nonfinite": "training.storage.nonfinite",
    "training.optimizer": "training.optimizers.adam",
    "training.options": "training.planning.options",
    "training.profiler": "training.storage.profiler",
    "training.replay": "training.storage.replay",
    "training.run_folder": "training.storage.run_folder",
    "training.schedule": "training.optimizers.schedule",
    "training.signals": "training.ranks.signals",
    "training.strategies": "training.optimizers.strategies",
    "training.zero": "training.optimizers.zero",
}

# A module -> where names that it offered are now -> those names, as `name` or `old=new`.
_NAMES = {
    "utils.rigid_utils": {
        "geometry.quaternions": (
            "invert_quat quat_multiply quat_multiply_by_vec quat_to_rot rot_to_quat"
        ),
        "geometry.rigid": "Rigid",
        "geometry.rotation": "Rotation",
        "geometry.vectors": "rot_matmul=multiply_matrices rot_vec_mul=multiply_vector",
    },
    "utils.superimposition": {"metrics.deviation": "superimpose"},
    "model.primitives": {
        "execution.fusions.sublayers": "affine",
        "execution.layer": "Sublayer=Layer",
        "ops.tiling": "one_batch_axis",
    },
    "ops.tiling": {"compat.retired.layers": "map_rows"},
    "settings.rules": {"compat.retired.rules": "BACKENDS RULES SECTIONS"},
    "cli.checks.plan": {"memory.report": "ABSENT_GPU_BYTES"},
    "cli.flags.step": {
        "compat.retired.commands": "setup_from",
        "training.planning.start": "DEFAULT_PRESET PRECISION",
    },
    "cli.train_rank": {"compat.retired.commands": "run_rank"},
    "training.optimizers.adam": {"compat.retired.gated": "Gate GatedAdam"},
    "training.run": {"compat.retired.commands": "train"},
    "cli.predict_setup": {
        "cli.models.predict": "job_from predict=run",
        "inference.plan": "PARAMS_DIR",
    },
    "cli.checks.benchmark": {
        "benchmarks.case": "Benchmark",
        "benchmarks.suite": "FORMAT_VERSION Row",
    },
    "training.ranks": {"training.ranks.group": "Ranks T joined"},
}

# A module -> a retired method of one of its classes -> the module that has it now, as a function.
_MEMBERS = {
    "execution.layer": {"Layer.policy_with": "compat.retired.layers"},
    "model.attention": {"AttentionProjections.attend": "compat.retired.layers"},
    "model.primitives": {"ResidualBlock.residual": "compat.retired.layers"},
    "training.optimizers.strategies": {
        "Strategy.accumulate": "compat.retired.gated",
        "Strategy.update": "compat.retired.gated",
    },
}

# A module -> a method -> the arguments that it no longer declares. See `keywords.py`.
_ARGUMENTS = {
    "model.evoformer": {
        "EvoformerBlock.forward": "recompute",
        "_MsaStack.update": "chunk_size",
        "EvoformerStack.forward": "chunk_size",
        "ExtraMSAStack.forward": "chunk_size",
    },
    "model.msa": {
        "MSARowAttentionWithPairBias.forward": "* residual",
        "MSAColumnAttention.forward": "* residual",
        "MSAColumnGlobalAttention.forward": "* residual",
    },
    "model.outer_product_mean": {"OuterProductMean.forward": "z * residual"},
    "model.pair_stack": {"PairBlock.forward": "recompute"},
    "model.pair_transition": {"PairTransition.forward": "mask chunk_size * residual"},
    "model.stack": {"Stack.run": "chunk_size"},
    "model.triangular_attention": {"TriangleAttention.forward": "chunk_size * residual"},
    "model.triangular_multiplicative_update": {
        "TriangleMultiplicativeUpdate.forward": "* residual"
    },
}


def _full(path: str) -> str:
    return f"openfold.{path}"


MODULES = {
    _full(old): new and _full(new) for old, new in (_UPSTREAM_MODULES | _MOVED_MODULES).items()
}
NAMES = {
    _full(module): {_full(home): names for home, names in homes.items()}
    for module, homes in _NAMES.items()
}
MEMBERS = {
    _full(module): {member: _full(home) for member, home in members.items()}
    for module, members in _MEMBERS.items()
}
ARGUMENTS = {_full(module): methods for module, methods in _ARGUMENTS.items()}
