"""Training: `plan_run` resolves a run, and `train` carries it out. See docs/api.md."""

from typing import TYPE_CHECKING

from openfold.lazy import lazy_names

if TYPE_CHECKING:
    from openfold.losses.total import Loss
    from openfold.training.planning.example import example_data
    from openfold.training.planning.plan import Plan, plan_run
    from openfold.training.trainer import Outcome, train

__all__ = ["Loss", "Outcome", "Plan", "example_data", "plan_run", "train"]
__getattr__ = lazy_names(
    __name__,
    {
        "Loss": "losses.total",
        "example_data": "training.planning.example",
        **dict.fromkeys(["Plan", "plan_run"], "training.planning.plan"),
        **dict.fromkeys(["Outcome", "train"], "training.trainer"),
    },
)
