"""Upstream's import path for loading weights. The code is in `openfold.weights`."""

from collections.abc import Mapping

from torch import Tensor, nn

from openfold.weights import names
from openfold.weights.assign import LoadReport, assign_weights_
from openfold.weights.deepmind import import_jax_weights_

__all__ = ["import_jax_weights_", "import_openfold_weights_"]


def import_openfold_weights_(model: nn.Module, state_dict: Mapping[str, Tensor]) -> LoadReport:
    """Load a state dict with v1 or v2 names, under any prefix."""
    state = {names.current_name(k): v for k, v in names.without_prefix(state_dict).items()}
    return assign_weights_(model, state, "The state dict")
