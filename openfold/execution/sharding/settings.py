"""What --sample_shards cannot go with."""

from ml_collections import ConfigDict

from openfold.errors import InputError

_UNSHARDED = {
    "compile": "torch.compile cannot trace the exchanges between the ranks",
    **dict.fromkeys(
        ["use_cuequivariance_attention", "use_cuequivariance_multiplicative_update"],
        "cuEquivariance's kernels take whole pair representations",
    ),
}


def check_shardable(config: ConfigDict, shards: int) -> None:
    if type(shards) is not int or shards < 1:
        raise InputError(f"sample_shards is {shards!r}; it must be a whole number, 1 or more.")
    for name, why in _UNSHARDED.items():
        if shards > 1 and config.globals.get(name):
            raise InputError(f"globals.{name} cannot go with --sample_shards {shards}: {why}.")
