"""The weight files of a run. Each says which run it is from, and from which step."""

import itertools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from openfold.training.module import AlphaFoldModule
from openfold.training.storage.kept import give_second_name
from openfold.training.storage.origin import INIT_WEIGHTS, ORIGIN, RUN_ID
from openfold.training.storage.run_folder import RunFolder
from openfold.training.storage.writing import dispensable, needed
from openfold.weights.containers import read_notes
from openfold.weights.saving import plain_weights, save_weights

log = logging.getLogger(__name__)

Weights = Mapping[str, Tensor]


class WeightFiles:
    def __init__(
        self,
        module: AlphaFoldModule,
        origin: Mapping[str, Any],
        baseline: Mapping[str, Any] | None = None,
    ) -> None:
        """`baseline` is the preset as it was when the run began."""
        self.origin, self.run_id = dict(origin), origin.get(RUN_ID)
        self.from_weights = bool(origin.get(INIT_WEIGHTS))
        self._module, self._baseline = module, baseline

    def average(self) -> Weights:
        """A copy of the averaged weights as they are now."""
        return plain_weights(self._module.average.model.state_dict(), self._module.config)

    def write(self, weights: Weights, path: Path, step: int, **more_notes: Any) -> None:
        notes = {ORIGIN: self.origin, "step": step} | more_notes
        with needed(path):
            save_weights(weights, self._module.config, path, self._baseline, notes)

    def write_average(self, path: Path) -> None:
        self.write(self._module.average.model.state_dict(), path, self._module.progress.step)

    def own_notes(self, path: Path) -> dict[str, Any]:
        """Empty unless this run wrote the file."""
        notes = read_notes(path)
        origin = notes.get(ORIGIN)
        return notes if isinstance(origin, dict) and origin.get(RUN_ID) == self.run_id else {}

    def keep_start(self, folder: RunFolder, resumed_from: RunFolder | None) -> None:
        """A later job may have to score them again, when the file that they came from is gone."""
        path = folder.start_weights
        if not self.from_weights or self.own_notes(path):
            return
        with dispensable(path):
            if self._module.progress.step == 0:
                set_aside(path)
                self.write_average(path)
            elif resumed_from and self.own_notes(resumed_from.start_weights):
                set_aside(path)
                give_second_name(resumed_from.start_weights, path)


def set_aside(path: Path) -> None:
    """Make room without losing what is there, unless that is a mere copy of starting weights."""
    if path.is_file() and read_notes(path).get("step") != 0:
        names = (path.with_stem(f"earlier_{path.stem}_{n}") for n in itertools.count(1))
        path.rename(aside := next(name for name in names if not name.exists()))
        log.warning("%s holds weights that were chosen earlier. It is now %s.", path, aside)
