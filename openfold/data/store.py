"""From names to `ChainData`: the chains of a data set, and the targets of a prediction."""

from __future__ import annotations

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Generator, Sequence
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path

from ml_collections import ConfigDict

from openfold.data.cache.feature_cache import FeatureCache
from openfold.data.cache.msas import load_msas
from openfold.data.cache.structures import StructureLoader
from openfold.data.catalog.build import names_file, pick_chain
from openfold.data.catalog.catalog import Catalog, some_of
from openfold.data.catalog.layouts import Alignments, Structures
from openfold.data.readers.blob import Blob
from openfold.data.readers.names import split_name
from openfold.data.records import ChainData, ChainStructure, Templates
from openfold.data.sources import DataSource, TemplateSource
from openfold.data.targets import chain_letters, check_size
from openfold.data.templates.custom import CustomTemplates
from openfold.data.templates.library import Query, TemplateLibrary
from openfold.errors import InputError

logger = logging.getLogger(__name__)

_MAX_LOGGED_NOTES = 5


class ChainStore:
    """Loads the chains of a catalog through the feature cache."""

    def __init__(self, source: DataSource, catalog: Catalog, config: ConfigDict) -> None:
        self.source, self.catalog = source, catalog
        self.cache = FeatureCache(source.cache_dir)
        self._loader = StructureLoader(self.cache)
        self._is_distillation = source.kind == "distillation"
        self._is_multimer = config.globals.is_multimer
        self._logged: set[str] = set()

        data = config.data
        self._max_rows, self._max_pairing_rows = _row_limits(config)
        self._min_plddt = data.filters.min_distillation_plddt
        self._min_template_age = timedelta(days=data.filters.min_template_age_days)
        self._template_count = data.eval.max_template_hits
        if source.kind != "validation":
            shuffled = data.train.shuffle_top_k_prefiltered or 0
            self._template_count = max(data.train.max_template_hits, shuffled)

        self._library = None
        if data.common.use_templates and source.template_dir is not None:
            is_shared = source.template_dir == source.structure_dir
            structures = catalog.structures if is_shared else _template_files(source.template_dir)
            self._library = TemplateLibrary(source.templates, structures, self._loader)

    def load(self, index: int) -> ChainData:
        """Raises InputError, naming the file, for a chain that cannot be used."""
        chain = self.read(index)
        if chain.notes and chain.name not in self._logged and len(self._logged) < _MAX_LOGGED_NOTES:
            self._logged.add(chain.name)
            logger.warning("%s: %s (check_data.py lists all)", chain.name, "; ".join(chain.notes))
        return chain

    def load_entry(self, entry: int) -> list[ChainData]:
        """The chains of a complex. Copies share MSAs and templates, never coordinates."""
        chains: list[ChainData] = []
        first_with: dict[str, ChainData] = {}
        for index in self.catalog.chains_of(entry):
            structure = self._structure(index)[0]
            if structure.sequence not in first_with:
                first_with[structure.sequence] = self.load(index)
            name, first = self.catalog.name(index), first_with[structure.sequence]
            chains.append(
                replace(first, name=name, chain_id=structure.chain_id, structure=structure)
            )
        return chains

    def read(self, index: int) -> ChainData:
        """As `load`, but leaves it to the caller to report the chain's notes."""
        structure, resolution, released, own_file = self._structure(index)
        sequence = structure.sequence
        filed_as = os.fsdecode(self.catalog.alignment_names[index])
        blobs, others = self.catalog.alignments.sort_files(filed_as)
        msas = load_msas(self.cache, blobs, sequence, self._max_rows, self._max_pairing_rows)
        templates = Templates.empty(len(sequence))
        if self._library:
            own_entry = self.catalog.entry_name(self.catalog.entries[index])
            latest = self._latest_template(released)
            query = Query(sequence, self._template_count, latest, self._is_multimer, own_entry)
            templates = self._library.templates(blobs, query)
        msa_notes = msas.notes if self.source.alignment_dir else ()  # The catalog says it once.
        unresolved = () if structure.mask.any() else ("no atom is resolved or confident",)
        return ChainData(
            name=self.catalog.name(index),
            chain_id=structure.chain_id,
            sequence=sequence,
            msa=msas.msa,
            pairing_msa=msas.pairing,
            templates=templates,
            structure=structure,
            resolution=resolution,
            is_distillation=self._is_distillation,
            notes=msa_notes + _unused_note(others, own_file) + unresolved,
        )

    def _structure(self, index: int) -> tuple[ChainStructure, float, str | None, Blob]:
        """The chain, and its entry's resolution, release date and file."""
        entry_id = self.catalog.entry_name(self.catalog.entries[index])
        blob = self.catalog.structures.find(entry_id)
        if blob is None:
            raise InputError(f"{self.source.structure_dir}: {entry_id} has no structure file")
        info = self._loader.info(blob)
        name, chain_id = self.catalog.name(index), os.fsdecode(self.catalog.chain_ids[index])
        wanted = chain_id or split_name(name)[1]
        picked = pick_chain(info.sequences, wanted, names_file(name, entry_id))
        chain = self._loader.chain(blob, picked or wanted)
        if self._is_distillation:
            return _confident_part(chain, self._min_plddt), 0.0, info.release_date, blob
        return chain, info.resolution or 0.0, info.release_date, blob

    def _latest_template(self, released: str | None) -> date | None:
        own = date.fromisoformat(released) - self._min_template_age if released else None
        return min(filter(None, (own, self.source.max_template_date)), default=None)


def _confident_part(chain: ChainStructure, min_plddt: float) -> ChainStructure:
    # Some predictors write pLDDT on a scale of 0 to 1.
    plddt = chain.b_factors * (100 if chain.b_factors.max() <= 1 else 1)
    mask = chain.mask & (plddt > min_plddt)[:, None]
    return replace(chain, mask=mask, positions=chain.positions * mask[..., None])


def _unused_note(blobs: list[Blob], own_file: Blob | None = None) -> tuple[str, ...]:
    """A set may keep a chain's structure beside its alignments."""
    names = sorted(blob.name for blob in blobs if not own_file or blob.name != own_file.name)
    return (f"not used, as no format of ours: {some_of(names, 10)}",) if names else ()


def _row_limits(config: ConfigDict) -> tuple[int, int]:
    common = config.data.common
    return common.max_msa_rows, common.max_pairing_rows if config.globals.is_multimer else 0


def _template_files(folder: Path) -> Structures:
    return Structures(folder, what="template")


def load_target(
    chains: Sequence[tuple[str, str]],
    alignment_dir: Path | str | None,
    templates: TemplateSource | None,
    config: ConfigDict,
    target_name: str | None = None,
) -> list[ChainData]:
    """The (name, sequence) chains of a prediction, in order.

    A chain's files are in `alignment_dir/<name>/` or `<name>.a3m`. Those under `target_name`,
    such as ColabFold's a3m of a complex, serve every chain.
    """
    check_size(target_name or "The target", [sequence for _, sequence in chains])
    alignments = Alignments(Path(alignment_dir)) if alignment_dir is not None else None
    cache = FeatureCache(None)
    finder = _template_finder(templates, config, cache)
    first_with: dict[str, ChainData] = {}
    copies = Counter(sequence for _, sequence in chains)
    for index, (name, sequence) in enumerate(chains):
        if sequence in first_with:
            continue
        names = _filed_under(alignments, chains, sequence, target_name) if alignments else []
        files = [alignments.sort_files(filed) for filed in names if alignments]
        blobs = list(dict.fromkeys(blob for read, _ in files for blob in read))
        unused = _unused_note([blob for _, others in files for blob in others])
        msas = load_msas(cache, blobs, sequence, *_row_limits(config))
        rank = sum(len(other) == len(sequence) for _, other in chains[:index])
        found = _target_templates(finder, templates, blobs, sequence, config, rank)
        chain = ChainData(name, "", sequence, msas.msa, msas.pairing, found, notes=msas.notes)
        first_with[sequence] = chain
        if alignments and not blobs:
            logger.warning("%s: no alignments in %s; using the sequence alone", name, alignment_dir)
        if notes := (chain.notes if blobs else ()) + unused:
            logger.warning("%s: %s", name, "; ".join(notes))
        if msas.copies not in (1, copies[sequence]):
            logger.warning(
                "%s: its alignment was made for %d copies, but the target has %d. To predict them "
                "all, repeat the sequence with ':' between the copies.",
                *(name, msas.copies, copies[sequence]),
            )
        if finder:
            _report_templates(name, found)
    return [
        replace(first_with[sequence], name=name, chain_id=chain_id)
        for (name, sequence), chain_id in zip(chains, chain_letters(len(chains)), strict=True)
    ]


def _filed_under(
    alignments: Alignments,
    chains: Sequence[tuple[str, str]],
    sequence: str,
    target_name: str | None,
) -> list[str]:
    """The name of the first copy that has files, and that of the whole target."""
    copies = [name for name, other in chains if other == sequence]
    spellings = (filed for name in copies for filed in _spellings(alignments, name, exact=False))
    names = [next(filter(alignments.files, spellings), copies[0])]
    if target_name is not None and all(name != target_name for name, _ in chains):
        spellings = _spellings(alignments, target_name, exact=True)
        names.append(next(filter(alignments.files, spellings), target_name))
    return list(dict.fromkeys(names))


def _spellings(alignments: Alignments, name: str, exact: bool) -> Generator[str, None, None]:
    """Also in another case, and under OpenFold's tag, which is the name's first word."""
    yield name
    yield from (other for other in alignments.table.names() if other.lower() == name.lower())
    if not exact:
        yield re.split(r"\W", name)[0]


def _template_finder(
    source: TemplateSource | None, config: ConfigDict, cache: FeatureCache
) -> TemplateLibrary | CustomTemplates | None:
    if source is None:
        return None
    if source.use_custom_template:
        if source.template_dir is None:
            raise InputError("A custom template needs a template folder or file.")
        if not config.data.common.use_templates:
            raise InputError("A custom template was given, but these weights use no templates.")
        return CustomTemplates(_template_files(source.template_dir))
    if source.template_dir is None or not config.data.common.use_templates:
        return None
    return TemplateLibrary(source, _template_files(source.template_dir), StructureLoader(cache))


def _target_templates(
    finder: TemplateLibrary | CustomTemplates | None,
    source: TemplateSource | None,
    blobs: list[Blob],
    sequence: str,
    config: ConfigDict,
    rank: int,
) -> Templates:
    count = config.data.predict.max_template_hits
    if finder is None or source is None:
        return Templates.empty(len(sequence))
    if isinstance(finder, CustomTemplates):
        return finder.templates(sequence, count, rank)
    query = Query(sequence, count, source.max_template_date, config.globals.is_multimer)
    return finder.templates(blobs, query)


def _report_templates(name: str, templates: Templates) -> None:
    by_cause = defaultdict(list)
    for hit, cause in templates.rejected:
        by_cause[cause].append(hit)
    parts = [f"templates {', '.join(templates.names)}" if len(templates) else "no templates"]
    parts += [
        f"rejected {len(hits)}, {cause} ({some_of(hits)})" for cause, hits in by_cause.items()
    ]
    level = logging.WARNING if by_cause and not len(templates) else logging.INFO
    logger.log(level, "%s: %s", name, "; ".join(parts))
