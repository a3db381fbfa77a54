"""Prediction, relaxation and evaluation. `Predictor` is the way in; see docs/api.md."""

from typing import TYPE_CHECKING

from openfold.lazy import lazy_names

if TYPE_CHECKING:
    from openfold.inference.folded import Folded
    from openfold.inference.predictor import Predictor

__all__ = ["Folded", "Predictor"]
__getattr__ = lazy_names(
    __name__, {"Folded": "inference.folded", "Predictor": "inference.predictor"}
)
