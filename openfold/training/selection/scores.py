"""The results of a run's validations, and when two of them can be compared."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ml_collections import ConfigDict

from openfold.settings.keys import flatten
from openfold.training.selection.metric import STRUCTURE_METRICS, Metric

Conditions = Mapping[str, str]

_OF_THE_SET = ("chains", "files", "templates", "max_template_date")
_OF_THE_INPUT = ("data.eval.", "data.common.")
_OF_THE_LOSS = ("loss.", "extra_losses.")
_FREE_OF_THE_LOSS = {f"val/{name}" for name in (*STRUCTURE_METRICS, "chains", "skipped_chains")}


def conditions_of(config: ConfigDict, run: Mapping[str, Any]) -> dict[str, str]:
    """What a score depends on, other than the weights."""
    settings = flatten(config) | dict(run)
    found = {k: v for k, v in settings.items() if k.startswith(_OF_THE_INPUT + _OF_THE_LOSS)}
    found |= {f"validation.{part}": run.get(f"validation.{part}") for part in _OF_THE_SET}
    found["extra_losses."] = sorted(key for key in run if key.startswith("extra_losses."))
    return {key: str(value) for key, value in found.items()}


@dataclass(frozen=True)
class Result:
    """One validation."""

    step: int
    metrics: dict[str, float]
    non_finite: int = 0  # chains that were left out for that

    @property
    def chains(self) -> int:
        return int(self.metrics.get("val/chains", 0))


@dataclass
class Scoreboard:
    """Every result under one set of conditions. It is the same on every rank."""

    metric: Metric
    conditions: Conditions
    results: dict[int, Result] = field(default_factory=dict)
    to_beat: float | None = None  # for early stopping

    def value(self, result: Result | None) -> float | None:
        return result.metrics.get(str(self.metric)) if result else None

    def ranked(self, results: Iterable[Result | None]) -> list[Result]:
        """Those that have the metric, the best first. Of equals, the earlier goes first.

        Weights that give NaN for the hard chains must not win by the mean of the easy ones.
        """
        name = str(self.metric)
        scored = [result for result in results if result and name in result.metrics]
        return sorted(
            scored, key=lambda r: (r.non_finite, -self.metric.merit(r.metrics[name]), r.step)
        )

    def ranked_steps(self, steps: Iterable[int]) -> list[int]:
        return [result.step for result in self.ranked(map(self.results.get, set(steps)))]

    def raises_the_bar(self, result: Result, min_delta: float) -> bool:
        """Whether `result` is a gain for early stopping. If so, it is now the one to beat."""
        value, merit = self.value(result), self.metric.merit
        fewest = min(each.non_finite for each in (result, *self.ranked(self.results.values())))
        if value is None or result.non_finite > fewest:
            return False
        if self.to_beat is not None and merit(value) <= merit(self.to_beat) + min_delta:
            return False
        self.to_beat = value
        return True

    def differences(self, earlier: Conditions) -> list[str]:
        """A setting that only one of two releases has is no difference."""
        return [key for key, value in self.conditions.items() if earlier.get(key, value) != value]

    def carried_over(self, stored: Mapping[str, Any], earlier: Conditions) -> Result | None:
        """A stored result, with those of its scores that still hold."""
        result = Result(stored["step"], stored["metrics"], stored["non_finite"])
        changed = self.differences(earlier)
        if not all(key.startswith(_OF_THE_LOSS) for key in changed):
            return None
        if changed:
            kept = {k: v for k, v in result.metrics.items() if k in _FREE_OF_THE_LOSS}
            return replace(result, metrics=kept)
        return result

    def continuing(self, stored: Mapping[str, Any] | None) -> "Scoreboard":
        """With those results of a `state_dict` that still hold."""
        if stored is None:
            return replace(self, results={})
        held = (self.carried_over(result, stored["conditions"]) for result in stored["results"])
        return replace(self, results={result.step: result for result in held if result})

    def rule(self) -> dict[str, Any]:
        """By what the best is chosen."""
        return {"metric": self.metric.name, "conditions": dict(self.conditions)}

    def follows(self, rule: Mapping[str, Any]) -> bool:
        """Whether what was the best by an earlier `rule` is so by this one."""
        changed = self.differences(rule["conditions"])
        if str(self.metric) in _FREE_OF_THE_LOSS:
            changed = [key for key in changed if not key.startswith(_OF_THE_LOSS)]
        return rule["metric"] == self.metric.name and not changed

    def state_dict(self) -> dict[str, Any]:
        results = [asdict(result) for result in self.results.values()]
        return self.rule() | {"results": results, "to_beat": self.to_beat}
