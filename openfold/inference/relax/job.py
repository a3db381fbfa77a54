"""Relaxing many structure files, so that one that fails does not end the rest."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from openfold.errors import InputError
from openfold.inference.relax.structure_file import relax_file, relaxed_path

logger = logging.getLogger(__name__)


def relax_files(
    structures: Sequence[Path], output_dir: Path | None, settings: ConfigDict, platform: str | None
) -> int:
    """Prints each file that it writes, and returns the number that failed."""
    targets = {source: relaxed_path(source, output_dir) for source in structures}
    for path, uses in Counter(path.resolve() for path in [*targets, *targets.values()]).items():
        if uses > 1:
            raise InputError(f"{path} would be written twice, or is both an input and an output")

    failures = 0
    for source, target in targets.items():
        try:
            relax_file(source, target, settings, platform)
            print(target)
        except InputError as error:
            logger.error("error: %s", error)
            failures += 1
    return failures
