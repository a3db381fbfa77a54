"""The one loss scaler of fp16 training, the same under every strategy."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

MAX_SCALE = 2.0**32


class LossScaler:
    """Halves the scale when gradients overflow and doubles it after a clean window.

    As in DeepSpeed, the first `hysteresis - 1` overflows since the last growth are forgiven.
    In the other precisions the scale is 1 and never moves.
    """

    def __init__(self, settings: ConfigDict, precision: str) -> None:
        self._settings = settings
        self._dynamic = precision == "16" and settings.dynamic
        self.scale = float(settings.initial_scale) if precision == "16" else 1.0
        self._clean_steps = 0
        self._overflows = 0

    @property
    def can_shrink(self) -> bool:
        return self._dynamic and self.scale > self._settings.min_loss_scale

    def record_overflow(self) -> None:
        if not self._dynamic:
            return
        self._clean_steps = 0
        self._overflows += 1
        if self.can_shrink and self._overflows >= self._settings.hysteresis:
            self.scale = max(self.scale / 2, float(self._settings.min_loss_scale))

    def record_update(self) -> None:
        if not self._dynamic:
            return
        self._clean_steps += 1
        if self._clean_steps >= self._settings.loss_scale_window:
            self.scale = min(self.scale * 2, max(MAX_SCALE, self.scale))
            self._clean_steps = self._overflows = 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "dynamic": self._dynamic,
            "scale": self.scale,
            "clean_steps": self._clean_steps,
            "overflows": self._overflows,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue a dynamic scale. One saved in another precision does not apply."""
        if self._dynamic and state["dynamic"]:
            self.scale = state["scale"]
            self._clean_steps, self._overflows = state["clean_steps"], state["overflows"]
