"""Runs the package with its jaxtyping annotations checked at every call. See test_shapes.py."""

import sys
from typing import IO

import numpy as np
from beartype import BeartypeConf, FrozenDict, beartype
from jaxtyping import install_import_hook

# An int may stand for a float, and NumPy's scalars for Python's.
_NUMBERS = {int: int | np.integer, float: float | int | np.number, bool: bool | np.bool_}
_STREAMS = {IO[bytes]: object}  # which only a static checker can judge
checker = beartype(conf=BeartypeConf(hint_overrides=FrozenDict(_NUMBERS | _STREAMS)))

if __name__ == "__main__":
    import tests.checked_shapes  # noqa: F401  (where the hook looks for the checker)

    folder, *packages = sys.argv[1:]
    install_import_hook([f"openfold.{name}" for name in packages], "tests.checked_shapes.checker")

    from pathlib import Path

    import torch

    from openfold.inference import Predictor
    from openfold.metrics.confidence import compute_plddt
    from tests.training.jobs import VALIDATION, train

    try:
        compute_plddt(torch.zeros(3))
    except TypeError:
        print("A wrong shape is refused.")
    for preset, sequence in (("tiny", "MKVLA"), ("tiny_multimer", "MKVLA:GIW")):
        flags = ["--max_steps", 1, "--batch_size", 2, *VALIDATION]
        settings = {"loss.violation.weight": 1, "loss.drmsd.weight": 1, "loss.tm.enabled": True}
        run = train(Path(folder, preset), *flags, preset=preset, settings=settings)
        Predictor(run.folder).fold(sequence)
