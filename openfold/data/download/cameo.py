"""The CAMEO validation set: a period's targets, their structures, sequences and alignments."""

import logging
import shlex
from collections.abc import Sequence

from openfold.data.download import layout
from openfold.data.download.cameo_list import period_targets
from openfold.data.download.items import Item, Request
from openfold.data.download.openproteinset import chain_alignments, pdb_name, structure_file
from openfold.data.readers.structure import read_structure
from openfold.errors import InputError
from openfold.files import atomic_write

logger = logging.getLogger(__name__)


def structures(request: Request) -> list[Item]:
    # An entry may have been withdrawn since it was a target.
    entries = sorted({name[:4] for name in _targets(request)})
    files = (structure_file(request, entry, layout.CAMEO_STRUCTURES) for entry in entries)
    return [Item((file,), optional=True) for file in files]


def alignments(request: Request) -> list[Item]:
    """Write each target's FASTA file, and find the alignments that OpenProteinSet has for it."""
    targets = _targets(request)
    kept = sorted({name for target in targets for name in _write_fasta(request, target)})
    if not kept:
        raise InputError(f"None of the {len(targets)} CAMEO targets can be used.")
    logger.info("CAMEO: kept %d chain(s) of %d targets", len(kept), len(targets))
    aligned = layout.Layout(request.root).names_in(layout.CAMEO_ALIGNMENTS)
    if others := sorted(aligned - set(kept)):
        logger.warning(
            "%s also holds %d chain(s) that are not among these targets, such as %s. Validation "
            "uses them too, until you remove their folders.",
            *(request.root / layout.CAMEO_ALIGNMENTS, len(others), others[0]),
        )
    items, missing = chain_alignments(request, kept, layout.CAMEO_ALIGNMENTS)
    if missing := sorted(set(missing) - aligned):
        logger.warning(
            "%d CAMEO target(s) have no published alignment. To validate on them too, run "
            "`openfold align %s %s` with your databases, and then this command again.",
            len(missing),
            shlex.quote(str(request.root / layout.CAMEO_FASTA)),
            shlex.quote(str(request.root / layout.CAMEO_ALIGNMENTS)),
        )
    return items


def hold_out(request: Request) -> None:
    """Write a filter that keeps the targets, and chains with their sequences, out of training."""
    folder = layout.Layout(request.root)
    if folder.training_arguments() is None or not folder.has(layout.CAMEO_FASTA):
        return
    targets = {name.removesuffix(".fasta") for name in folder.names_in(layout.CAMEO_FASTA)}
    held_out = targets.union(*(request.twins.get(name, ()) for name in targets))
    names = (folder.names_in(layout.ALIGNMENTS) | set(request.twins)) - held_out
    with atomic_write(request.root / layout.TRAIN_FILTER) as stream:
        stream.writelines(f"{name}\n" for name in sorted(names))


def _targets(request: Request) -> Sequence[str]:
    if request.cameo_targets is None:
        request.cameo_targets = period_targets(request)
    return request.cameo_targets


def _write_fasta(request: Request, target: str) -> list[str]:
    """Returns the target's usable chains. An entry gives one chain of each of its sequences."""
    entry, _, chain_id = target.partition("_")
    path = structure_file(request, entry, layout.CAMEO_STRUCTURES).path
    if not path.exists():
        logger.warning("CAMEO: left out %s: its structure could not be fetched", target)
        return []
    try:
        chains = read_structure(path).chains
    except InputError as error:
        logger.warning("CAMEO: left out %s: %s", target, error)
        return []
    if chain_id and chain_id not in chains:
        logger.warning(
            "CAMEO: left out %s: %s has no such protein chain, only %s",
            *(target, path, ", ".join(chains) or "other molecules"),
        )
        return []
    names: dict[str, str] = {}
    for key in [chain_id] if chain_id else chains:
        sequence, name = chains[key].sequence, pdb_name(f"{entry}_{key}")
        if name and len(sequence) <= (request.cameo_max_length or len(sequence)):
            names.setdefault(sequence, name)
    for sequence, name in names.items():
        with atomic_write(request.root / layout.CAMEO_FASTA / f"{name}.fasta") as stream:
            stream.write(f">{name}\n{sequence}\n")
    return list(names.values())
