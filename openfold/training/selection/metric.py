"""The `val/` metric by which a run chooses its best weights and stops early."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from ml_collections import ConfigDict

from openfold.data.loading.chain_set import ChainSet
from openfold.errors import InputError, nearest
from openfold.losses.total import Loss

_HIGHER_IS_BETTER = ("lddt_ca", "gdt_ts", "gdt_ha", "dockq")
# What no setting of a loss changes.
STRUCTURE_METRICS = (*_HIGHER_IS_BETTER, "drmsd_ca", "alignment_rmsd")
_COMPUTED_AT_WEIGHT_0 = (
    *("loss", "unscaled_loss", "fape", "supervised_chi"),
    *("distogram", "masked_msa", "plddt_loss", "experimentally_resolved"),
)


@dataclass(frozen=True)
class Metric:
    name: str = "lddt_ca"
    higher_is_better: bool = True

    def __str__(self) -> str:
        return f"val/{self.name}"

    def merit(self, value: float) -> float:
        """Higher is better."""
        return value if self.higher_is_better else -value


def choose_metric(name: str | None, config: ConfigDict, extra: Mapping[str, Loss]) -> Metric:
    """Refuse now what no validation of this run would give."""
    if name is None:
        return Metric()
    name, is_multimer = name.removeprefix("val/"), config.globals.is_multimer
    weights = {k: x.weight for k, x in config.loss.items() if hasattr(x, "weight")}
    losses = {*_COMPUTED_AT_WEIGHT_0, *extra, *filter(weights.get, weights)}
    losses |= {"tm"} if config.loss.tm.enabled else set()
    losses -= set() if is_multimer else {"chain_center_of_mass"}
    if name in losses:  # one with a negative weight is a reward
        return Metric(name, name in extra and (extra[name].weight or 0) < 0)
    if name in ("dockq", "chain_center_of_mass") and not is_multimer:
        raise InputError(f"--best_metric {name} scores complexes, so it needs a multimer model.")
    if name in STRUCTURE_METRICS:
        return Metric(name, name in _HIGHER_IS_BETTER)
    if name in weights:
        raise InputError(f"--best_metric {name} is not computed while loss.{name}.weight is 0.")
    known = [*STRUCTURE_METRICS, *sorted(losses)]
    raise InputError(
        f"--best_metric {name!r} is not a score of this run. Did you mean "
        f"{nearest(name, known)!r}? There are: {', '.join(known)}."
    )


def check_scorable(metric: Metric, validation: ChainSet) -> None:
    if metric == Metric("dockq") and np.diff(validation.catalog.entry_starts).max() < 2:
        raise InputError(
            f"--best_metric dockq scores complexes, and {validation.source.structure_dir} gives "
            "only single chains."
        )
