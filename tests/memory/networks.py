from tests.support import micro_config

# An Evoformer and little else, so that a trace takes about a second.
_BARE = {
    "model.template.enabled": False,
    "model.extra_msa.enabled": False,
    "model.structure_module.no_blocks": 1,
    "model.evoformer_stack.no_blocks": 12,
    "globals.c_z": 32,
    "data.train.crop_size": 64,
}


def bare_config(overrides=None):
    return micro_config(overrides=_BARE | (overrides or {}))
