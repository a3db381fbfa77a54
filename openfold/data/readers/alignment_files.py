"""What each file of a chain's alignment folder is for."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum

from openfold.data.readers.blob import Blob

_ALIGNMENT_NAME = re.compile(
    r"([^.].*)\.(a3m|a2m|sto|stk|sth|stockholm|afa|aln|clustal|hhr|m8)(?:\.gz)?$", re.IGNORECASE
)
_CERTAIN_NAME = re.compile(r"\.(a3m|a2m|sto|stk|hhr)(?:\.gz)?$", re.IGNORECASE)
_GENERAL_NAME = re.compile(r"\.(fasta|fa|faa|fas|mfa|csv)(?:\.gz)?$", re.IGNORECASE)
_DATABASE_SUFFIX = re.compile(r"_pdb(?:70|100)(?:_\d+)?$")  # colabfold_search's, on its hits
_HMMSEARCH_NAMES = ("hmm_output", "hmmsearch_output", "pdb_hits")
_HMMSEARCH_CONTENT = re.compile(rb"/\d+-\d+\s.*mol:(?:protein|na) length:")
_PAIRED_NAME = re.compile(r"(?:^|[._])pair(?:ed)?(?:_hits)?\.", re.IGNORECASE)


class Role(Enum):
    MSA = "an MSA"
    SPECIES = "an MSA whose rows are paired by species"
    PAIRED = "an MSA whose rows pair with the same rows of the other chains"
    HHR = "template hits of HH-suite"
    HMMSEARCH = "template hits of hmmsearch"
    TABLE = "template hits in a table"


@dataclass(frozen=True)
class AlignmentFile:
    blob: Blob
    role: Role
    is_stockholm: bool

    @property
    def may_be_something_else(self) -> bool:
        """Programs give names such as `.fasta` and `.aln` to all kinds of content."""
        return not _CERTAIN_NAME.search(self.blob.name) and "." in self.blob.name


def alignment_stem(name: str) -> str | None:
    """The name without its extensions, if it is that of an alignment or a hit file."""
    match = _ALIGNMENT_NAME.match(name)
    if match and match[2].lower() == "m8":
        return _DATABASE_SUFFIX.sub("", match[1])
    return match[1] if match else None


def may_hold_alignment(name: str) -> bool:
    """Whether to open a file of a chain's folder."""
    return bool(alignment_stem(name) or _GENERAL_NAME.search(name))


def classify(blobs: list[Blob]) -> list[AlignmentFile]:
    """Tell formats by content. UniRef comes first, as in AlphaFold, and the rest by name."""
    ordered = sorted(blobs, key=lambda b: (not b.name.lower().startswith("uniref"), b.name.lower()))
    return [_classify(blob) for blob in ordered]


def _classify(blob: Blob) -> AlignmentFile:
    head, name = blob.head(), blob.name.lower()
    is_stockholm = re.match(rb"#\s*STOCKHOLM|#=G[FS] ", head, re.IGNORECASE) is not None
    if re.match(rb"Query\s", head) or (".hhr" in name[-7:] and not head.startswith((b">", b"#"))):
        role = Role.HHR
    elif name.removesuffix(".gz").endswith(".m8"):
        role = Role.TABLE
    elif name.startswith(_HMMSEARCH_NAMES) or _HMMSEARCH_CONTENT.search(head):
        role = Role.HMMSEARCH
    elif name.startswith("uniprot"):
        role = Role.SPECIES
    else:
        role = Role.PAIRED if _PAIRED_NAME.search(name) else Role.MSA
    return AlignmentFile(blob, role, is_stockholm)
