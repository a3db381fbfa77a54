"""The CAMEO validation set: a period's targets, their structures, sequences and alignments."""

import logging

from openfold.data.download import layout
from openfold.data.download.items import Item, Request
from openfold.data.download.openproteinset import chain_alignments, pdb_name, structure_file
from openfold.data.readers.structure import read_structure
from openfold.errors import InputError
from openfold.files import atomic_write, read_json

logger = logging.getLogger(__name__)


def structures(request: Request) -> list[Item]:
    # An entry may have been withdrawn since it was a target.
    entries = sorted({name[:4] for name in _targets(request)})
    files = (structure_file(request, entry, layout.CAMEO_STRUCTURES) for entry in entries)
    return [Item((file,), optional=True) for file in files]


def alignments(request: Request) -> list[Item]:
    """Write each target's FASTA file, and find the alignments that OpenProteinSet has for it."""
    targets = _targets(request)
    kept = [name for name in targets if _write_fasta(request, name)]
    if not kept:
        raise InputError(f"None of the {len(targets)} CAMEO targets can be used.")
    logger.info("CAMEO: kept %d of %d targets", len(kept), len(targets))
    aligned = layout.Layout(request.root).names_in(layout.CAMEO_ALIGNMENTS)
    items, missing = chain_alignments(request, kept, layout.CAMEO_ALIGNMENTS)
    if missing := sorted(set(missing) - aligned):
        logger.warning(
            "%d CAMEO target(s) have no published alignment. To validate on them too, run "
            "`openfold align %s %s` with your databases.",
            len(missing),
            request.root / layout.CAMEO_FASTA,
            request.root / layout.CAMEO_ALIGNMENTS,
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


def _targets(request: Request) -> list[str]:
    """The list is saved, so that the validation set stays the same from run to run."""
    period, end = request.cameo_period, request.cameo_end_date
    pages = request.mirrors.urls("cameo", f"modeling/targets/{period}/ajax/")
    urls = tuple(f"{page}?to_date={end}" for page in pages)
    path = request.fetch_now(urls, f"cameo/targets_{period}_{end}.json")
    try:
        rows = read_json(path)["aaData"]
        names = {pdb_name(f"{row['pdbid']}_{row['pdbid_chain']}") for row in rows}
    except (InputError, KeyError, TypeError):
        names = set()
    if not any(names):
        path.unlink()
        raise InputError(f"{urls[0]} lists no targets.")
    return sorted(filter(None, names))


def _write_fasta(request: Request, name: str) -> bool:
    """Whether the target is usable."""
    entry, chain_id = name.split("_")
    path = structure_file(request, entry, layout.CAMEO_STRUCTURES).path
    if not path.exists():
        logger.warning("CAMEO: left out %s: its structure could not be fetched", name)
        return False
    try:
        chain = read_structure(path).chains.get(chain_id)
    except InputError as error:
        logger.warning("CAMEO: left out %s: %s", name, error)
        return False
    if chain is None:
        logger.warning("CAMEO: left out %s: %s has no such protein chain", name, path)
        return False
    if request.cameo_max_length and len(chain.sequence) > request.cameo_max_length:
        return False
    with atomic_write(request.root / layout.CAMEO_FASTA / f"{name}.fasta") as stream:
        stream.write(f">{name}\n{chain.sequence}\n")
    return True
