"""Copying a state dict into a network, with an account of what did not match."""

import dataclasses
import logging
from collections.abc import Mapping

from torch import Tensor, nn

from openfold.errors import InputError
from openfold.weights import names

logger = logging.getLogger(__name__)

# Parts that some released models have and others lack. Fine-tuning may add one (that is how
# the pTM models were made), so a file need not hold them.
OPTIONAL_PARTS = ("template_embedder.", "aux_heads.tm.")


@dataclasses.dataclass(frozen=True)
class LoadReport:
    """What a load left out. `missing` parameters keep the values that they had."""

    loaded: int
    missing: tuple[str, ...]
    unexpected: tuple[str, ...]


def compare_weights(
    expected: Mapping[str, Tensor], state: Mapping[str, Tensor], source: str
) -> LoadReport:
    """Compare names and shapes. Raises unless all that is missing is whole optional parts."""
    misshapen = [
        f"{name} ({list(state[name].shape)} in the file, {list(tensor.shape)} in the network)"
        for name, tensor in expected.items()
        if name in state and state[name].shape != tensor.shape
    ]
    if misshapen:
        raise InputError(
            f"{source} holds a network of another kind or size: {names.summarize(misshapen, 2)}"
        )
    absent = tuple(p for p in OPTIONAL_PARTS if not any(name.startswith(p) for name in state))
    missing = tuple(name for name in expected if name not in state)
    needed = [name for name in missing if not name.startswith(absent)]
    if needed:
        raise InputError(f"{source} lacks parameters of the network: {names.summarize(needed)}")
    unexpected = tuple(name for name in state if name not in expected)
    return LoadReport(len(expected) - len(missing), missing, unexpected)


def log_report(report: LoadReport, source: str) -> None:
    if report.missing:
        listed = names.summarize(report.missing)
        logger.warning("%s lacks %s; these start untrained", source, listed)
    if report.unexpected:
        listed = names.summarize(report.unexpected)
        logger.warning("%s also holds %s; these are not used", source, listed)


def assign_weights_(model: nn.Module, state: Mapping[str, Tensor], source: str) -> LoadReport:
    """Copy `state` into `model`, or raise before anything has changed."""
    expected = model.state_dict()
    state = names.with_fusion(state, names.is_fused(expected))
    report = compare_weights(expected, state, source)
    model.load_state_dict(state, strict=False)
    log_report(report, source)
    return report
