"""Copying a state dict into a network, with an account of what did not match."""

import dataclasses
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from openfold.errors import InputError
from openfold.weights import names

logger = logging.getLogger(__name__)

# Parts that some released models have and others lack. Fine-tuning may add one (that is how
# the pTM models were made), so a file need not hold them.
OPTIONAL_PARTS = ("template_embedder.", "aux_heads.tm.")
PARTIAL_HINT = "If you have added them, --partial_weights lets them start untrained"


@dataclasses.dataclass(frozen=True)
class LoadReport:
    """What a load left out. `missing` parameters keep the values that they had."""

    loaded: int
    missing: tuple[str, ...]
    unexpected: tuple[str, ...]


def compare_weights(
    expected: Mapping[str, Tensor], state: Mapping[str, Tensor], source: str, partial: bool = False
) -> LoadReport:
    """Compare names and shapes. Raises unless all that is missing is whole optional parts.

    With `partial`, any parameter may be missing, and one of another shape counts as missing.
    """
    misshapen = {
        name: f"{name} ({list(state[name].shape)} in the file, {list(x.shape)} in the network)"
        for name, x in expected.items()
        if name in state and state[name].shape != x.shape
    }
    if misshapen and not partial:
        listed = names.summarize(misshapen.values(), 2)
        raise InputError(f"{source} holds a network of another kind or size: {listed}")
    absent = tuple(p for p in OPTIONAL_PARTS if not any(name.startswith(p) for name in state))
    missing = tuple(name for name in expected if name not in state or name in misshapen)
    needed = [name for name in missing if not name.startswith(absent)]
    if needed and not partial:
        raise InputError(
            f"{source} lacks parameters of the network: {names.summarize(needed)}. {PARTIAL_HINT}"
        )
    unexpected = tuple(name for name in state if name not in expected)
    return LoadReport(len(expected) - len(missing), missing, unexpected)


def _by_pattern(parameters: Iterable[str]) -> str:
    """Every name, with the blocks of a stack on one line."""
    groups = defaultdict(list)
    for name in parameters:
        groups[re.sub(r"\.\d+\.", ".*.", name)].append(name)
    lines = (
        f"{key} ({len(all_)} of them)" if all_[1:] else all_[0] for key, all_ in groups.items()
    )
    return "".join(f"\n  {line}" for line in lines)


def log_report(report: LoadReport, source: str) -> None:
    if report.missing:
        listed = _by_pattern(report.missing)
        logger.warning("%s lacks these parameters; they start untrained:%s", source, listed)
    if report.unexpected:
        listed = names.summarize(report.unexpected)
        logger.warning("%s also holds %s; these are not used", source, listed)


def assign_weights_(
    model: nn.Module, state: Mapping[str, Tensor], source: str, partial: bool = False
) -> LoadReport:
    """Copy `state` into `model`, or raise before anything has changed."""
    expected = model.state_dict()
    state = names.with_fusion(state, names.is_fused(expected))
    report = compare_weights(expected, state, source, partial)
    model.load_state_dict({k: x for k, x in state.items() if k not in report.missing}, strict=False)
    log_report(report, source)
    return report
