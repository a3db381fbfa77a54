import pytest


@pytest.fixture(scope="session")
def start_weights(tmp_path_factory):
    """The micro network with no zeros in it, so that every layer has a gradient."""
    from openfold.model.model import AlphaFold
    from openfold.weights.saving import save_weights
    from tests.support import micro_config, randomize_
    from tests.training.jobs import SETTINGS

    config = micro_config(overrides=SETTINGS)
    path = tmp_path_factory.mktemp("start") / "start.safetensors"
    save_weights(randomize_(AlphaFold(config)).state_dict(), config, path)
    return path


@pytest.fixture(scope="session")
def from_start(start_weights):
    return ["--resume_from_ckpt", start_weights, "--resume_model_weights_only"]
