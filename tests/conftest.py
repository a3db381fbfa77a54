import json
import os
import runpy
import sys

import numpy as np
import pytest

from openfold.files import atomic_write
from openfold.settings.legacy import say_once
from tests.support import shared_path

# Triton reads this when it is imported. Looking for the driver keeps torch out of light tests.
if not os.path.exists("/dev/nvidiactl"):
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_collection_modifyitems(items):
    """The longest test first, or the other workers would wait for it at the end."""
    items.sort(key=lambda item: item.path.name != "test_overfit.py")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _notices_are_said_again():
    say_once.cache_clear()
    if routes := sys.modules.get("openfold.execution.routes"):
        routes._said.clear()


@pytest.fixture(scope="session", autouse=True)
def _private_cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("user_cache")))
        patch.delenv("OPENFOLD_CACHE_DIR", raising=False)
        yield


@pytest.fixture(scope="session")
def reference_weights(tmp_path_factory):
    """Maps a DeepMind model name to an .npz of the seeded weights that the references used."""
    folder = tmp_path_factory.getbasetemp()
    if os.environ.get("PYTEST_XDIST_WORKER"):
        folder = folder.parent

    def write(name):
        path = folder / f"params_{name}.npz"
        if not path.exists():
            make_weights = runpy.run_path(str(shared_path("reference/weights.py")))["make_weights"]
            manifest = json.loads(shared_path(f"reference/params_{name}.json").read_text())
            with atomic_write(path, "wb", durable=False) as stream:
                np.savez(stream, **make_weights(manifest))
        return path

    yield write
    if not os.environ.get("PYTEST_XDIST_WORKER"):
        for path in folder.glob("params_*.npz"):
            path.unlink()
