"""A generous upper bound on a step's activations, from the sizes alone.

Most runs fit their device several times over. The bound shows that at no cost, and only the other
runs are traced. The tests hold it above the trace.
"""

from ml_collections import ConfigDict

from openfold.memory.synthetic import Shape
from openfold.ops.policy import ExecutionPolicy

FP32 = 4
KEPT_PER_BLOCK = 8  # copies of each representation that a block keeps without checkpointing
KEPT_PER_PLAIN_BLOCK = 16  # of its widest intermediate, on the reference back end
KEPT_PER_WHOLE_BLOCK = 16  # the same with `keep_intermediates`, in the compute dtype
WORKING_COPIES = 10  # of the widest representation, in fp32
WORKING_TILES = 16
FEATURES_PER_MSA_CELL = 64
PAIR_CHANNELS = 128  # of embedders and heads, whatever c_z is
VALUES_PER_IPA_LOGIT = 16
LOSS_BYTES_PER_PAIR = 14 * 14 * 16 * FP32
LOSS_TILE_BYTES = 256 << 20


def activation_bound(config: ConfigDict, policy: ExecutionPolicy, shape: Shape, train: bool) -> int:
    """`policy` has its back end and tile size written out. Checkpointing only lowers the need."""
    assert policy.tile_bytes is not None
    residues, pairs = shape.residues, shape.residues**2
    stacks = _stacks(config, shape)
    cells = (shape.clusters + shape.extra_rows // 8 + 1) * residues
    total = FP32 * FEATURES_PER_MSA_CELL * cells * shape.passes
    widest = max(PAIR_CHANNELS * pairs, *(narrow for _, narrow, _ in stacks))
    untiled = max(wide for _, _, wide in stacks)
    total += FP32 * WORKING_COPIES * widest
    if train:
        size = policy.compute_dtype.itemsize
        for blocks, narrow, wide in stacks:
            total += blocks * size * KEPT_PER_BLOCK * narrow
            total += blocks * FP32 * KEPT_PER_PLAIN_BLOCK * wide * (policy.backend == "reference")
            total += blocks * size * KEPT_PER_WHOLE_BLOCK * wide * policy.keep_intermediates
    structure = config.model.structure_module
    layer = pairs * structure.no_heads_ipa + residues * (structure.c_s + PAIR_CHANNELS)
    total += FP32 * VALUES_PER_IPA_LOGIT * layer * (structure.no_blocks if train else 1)
    tile = FP32 * untiled * shape.batch_size
    if policy.backend != "reference" and policy.chunk_size is None:
        tile = min(tile, max(policy.tile_bytes, tile // residues))
    losses = min(LOSS_TILE_BYTES, LOSS_BYTES_PER_PAIR * pairs * shape.batch_size)
    return total * shape.batch_size + WORKING_TILES * tile + losses


def _stacks(config: ConfigDict, shape: Shape) -> list[tuple[int, int, int]]:
    """Each stack's blocks, and the values in its representations and its widest intermediate."""
    residues, pairs = shape.residues, shape.residues**2
    model, stacks = config.model, []
    for stack, rows in (
        (model.evoformer_stack, shape.clusters + shape.templates),
        (model.extra_msa.extra_msa_stack, shape.extra_rows),
    ):
        msa_width = max(stack.c_m, stack.no_heads_msa * stack.c_hidden_msa_att)
        pair_width = max(
            stack.c_z, stack.c_hidden_mul, stack.no_heads_pair * stack.c_hidden_pair_att
        )
        narrow = rows * residues * msa_width + pairs * pair_width
        keys = max(residues, rows) if stack is model.evoformer_stack else residues
        logits = (
            rows * residues * keys * stack.no_heads_msa + pairs * residues * stack.no_heads_pair
        )
        expanded = max(4, stack.transition_n) * narrow
        stacks.append(
            (stack.no_blocks, narrow, max(logits, expanded, pairs * stack.c_hidden_opm**2))
        )
    stack = model.template.template_pair_stack
    cells = shape.templates * pairs
    narrow = cells * max(stack.c_t, stack.c_hidden_tri_mul, PAIR_CHANNELS // 2)
    wide = max(cells * residues * stack.no_heads, max(4, stack.pair_transition_n) * narrow)
    return [*stacks, (stack.no_blocks, narrow, wide)]
