"""One jackhmmer round and hmmsearch, in process, with AlphaFold's thresholds (supplement 1.2.2).

The database streams past a batch of queries once. Only each query's best hits are kept on the
way, so memory depends on the cap and not on how conserved the protein is.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pyhmmer
from pyhmmer.easel import MSAFile, TextSequence
from pyhmmer.plan7 import HMM, Background, Builder, TopHits

from openfold.data.search.database import AMINO, protein_blocks
from openfold.data.search.rows import Row, row_from_pairwise, write_stockholm


@dataclass(frozen=True)
class Thresholds:
    """E-values for a sequence and for its domains, and the P-values of HMMER's three filters."""

    sequence_evalue: float
    domain_evalue: float
    filters: tuple[float, float, float]


JACKHMMER = Thresholds(1e-4, 1e-3, (5e-4, 5e-5, 5e-7))
HMMSEARCH = Thresholds(100.0, 100.0, (0.1, 0.1, 0.1))


@dataclass(frozen=True, slots=True)
class _Candidate:
    score: float
    sequence_pvalue: float
    domain_pvalue: float
    row: Row


class _BestHits:
    """One query's best domains so far. E-values wait until the database's size is known."""

    def __init__(self, thresholds: Thresholds, limit: int) -> None:
        self.thresholds = thresholds
        self.limit = limit
        self.candidates: list[_Candidate] = []
        self.sequence_pvalues: list[float] = []

    def add(self, hits: TopHits, searched: int) -> None:
        self.sequence_pvalues += [hit.pvalue for hit in hits]
        floor = self.candidates[-1].score if len(self.candidates) == self.limit else -math.inf
        for hit in hits:
            if hit.score <= floor:
                continue
            for domain in hit.domains:
                if domain.pvalue > self.thresholds.domain_evalue:
                    continue
                local = domain.alignment
                aligned = row_from_pairwise(
                    local.hmm_sequence, local.target_sequence, local.hmm_from - 1, local.hmm_length
                )
                name = f"{hit.name}/{local.target_from}-{local.target_to}"
                row = Row(name, aligned, f"[subseq from] {hit.description or hit.name}")
                self.candidates.append(_Candidate(hit.score, hit.pvalue, domain.pvalue, row))
        cutoff = self.thresholds.sequence_evalue / searched
        self.sequence_pvalues = [pvalue for pvalue in self.sequence_pvalues if pvalue <= cutoff]
        significant = (c for c in self.candidates if c.sequence_pvalue <= cutoff)
        self.candidates = sorted(significant, key=lambda c: -c.score)[: self.limit]

    def rows(self) -> list[Row]:
        # A domain's E-value is conditional: it counts only the significant sequences.
        cutoff = self.thresholds.domain_evalue / max(len(self.sequence_pvalues), 1)
        return [c.row for c in self.candidates if c.domain_pvalue <= cutoff]


def search(
    profiles: Sequence[HMM], database: Path, thresholds: Thresholds, limit: int, cpus: int
) -> list[list[Row]]:
    """Each profile's best `limit` hits in a FASTA database, best first."""
    best = [_BestHits(thresholds, limit) for _ in profiles]
    msv, viterbi, forward = thresholds.filters
    searched = 0
    for block in protein_blocks(database):
        searched += len(block)
        results = pyhmmer.hmmsearch(
            profiles, block, cpus=cpus, F1=msv, F2=viterbi, F3=forward,
            Z=searched, E=thresholds.sequence_evalue,
        )  # fmt: skip
        for kept, hits in zip(best, results, strict=True):
            kept.add(hits, searched)
    return [kept.rows() for kept in best]


def sequence_profile(sequence: str) -> HMM:
    """The profile with which jackhmmer starts."""
    query = TextSequence(name="query", sequence=sequence).digitize(AMINO)
    return Builder(AMINO).build(query, Background(AMINO))[0]


def alignment_profile(rows: Sequence[Row], scratch: Path) -> HMM:
    """hmmbuild's profile of an MSA, with one match state for each residue of its first row."""
    path = scratch / "profile.sto"
    numbered = [Row(str(index), row.aligned) for index, row in enumerate(rows)]
    write_stockholm(path, numbered, len(rows[0].aligned))
    with MSAFile(path, format="stockholm", digital=True, alphabet=AMINO) as alignments:
        (msa,) = alignments
    msa.name = "query"
    return Builder(AMINO, architecture="hand").build_msa(msa, Background(AMINO))[0]
