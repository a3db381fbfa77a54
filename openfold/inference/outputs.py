"""The files of one prediction, under upstream's names."""

import dataclasses
import logging
import pickle
from functools import lru_cache
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from openfold.errors import InputError
from openfold.files import atomic_write
from openfold.inference.relax.amber import relax
from openfold.inference.timings import TimingsFile
from openfold.np.prediction import Prediction
from openfold.reports.scores import write_scores
from openfold.reports.structures import write_structure

logger = logging.getLogger(__name__)

_ENDINGS = (
    *(f"_{state}.{kind}" for state in ("unrelaxed", "relaxed") for kind in ("pdb", "cif")),
    *("_scores.json", "_output_dict.pkl"),
)
_timings_file = lru_cache(maxsize=1)(TimingsFile)


@dataclasses.dataclass(frozen=True)
class OutputOptions:
    directory: Path
    postfix: str | None = None
    cif: bool = False
    relax: bool = False
    save_outputs: bool = False
    subtract_plddt: bool = False

    def paths(self, stem: Path) -> dict[str, Path]:
        """The files that these options ask for."""
        kind = "cif" if self.cif else "pdb"
        endings = {"unrelaxed": f"_unrelaxed.{kind}", "scores": "_scores.json"}
        if self.relax:
            endings["relaxed"] = f"_relaxed.{kind}"
        if self.save_outputs:
            endings["outputs"] = "_output_dict.pkl"
        return {role: Path(f"{stem}{ending}") for role, ending in endings.items()}


def remove_outdated(stem: Path) -> None:
    """Leave no file of an earlier prediction of this name, where it would pass for the new one."""
    for ending in _ENDINGS:
        Path(f"{stem}{ending}").unlink(missing_ok=True)


def write_unrelaxed(
    prediction: Prediction, outputs: dict[str, Any], stem: Path, options: OutputOptions
) -> None:
    paths = options.paths(stem)
    write_structure(prediction, paths["unrelaxed"], options.subtract_plddt)
    write_scores(prediction, paths["scores"])
    if options.save_outputs:
        with atomic_write(paths["outputs"], "wb") as stream:
            pickle.dump(outputs, stream, protocol=pickle.HIGHEST_PROTOCOL)


def write_relaxed(
    prediction: Prediction, settings: ConfigDict, stem: Path, options: OutputOptions
) -> str | None:
    """Returns why relaxation failed, if it did; the prediction is then still of use."""
    paths = options.paths(stem)
    try:
        relaxed = prediction.with_protein(relax(prediction.protein, settings))
    except InputError as error:
        logger.warning("%s is kept, but was not relaxed: %s", paths["unrelaxed"], error)
        return str(error)
    write_structure(relaxed, paths["relaxed"], options.subtract_plddt)
    return None


def record_timings(directory: Path, name: str, seconds: dict[str, float]) -> None:
    """Add a target to `timings.json`, keeping those of earlier runs."""
    rounded = {step: round(spent, 3) for step, spent in seconds.items()}
    _timings_file(directory / "timings.json").record(name, rounded)
