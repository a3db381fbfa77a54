"""What each file of a chain's alignment folder is for."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum

from openfold.data.readers.blob import Blob

_ALIGNMENT_NAME = re.compile(r"([^.].*)\.(a3m|a2m|sto|stk|hhr)(?:\.gz)?$", re.IGNORECASE)
_HMMSEARCH_NAMES = ("hmm_output", "hmmsearch_output", "pdb_hits")
_HMMSEARCH_CONTENT = re.compile(rb"/\d+-\d+\s.*mol:(?:protein|na) length:")
_PAIRED_NAME = re.compile(r"(?:^|[._])pair(?:ed)?(?:_hits)?\.", re.IGNORECASE)


class Role(Enum):
    MSA = "an MSA"
    SPECIES = "an MSA whose rows are paired by species"
    PAIRED = "an MSA whose rows pair with the same rows of the other chains"
    HHR = "template hits of HH-suite"
    HMMSEARCH = "template hits of hmmsearch"


@dataclass(frozen=True)
class AlignmentFile:
    blob: Blob
    role: Role
    is_stockholm: bool


def alignment_stem(name: str) -> str | None:
    """The name without its extensions, if it is that of an alignment or a hit file."""
    match = _ALIGNMENT_NAME.match(name)
    return match[1] if match else None


def classify(blobs: list[Blob]) -> list[AlignmentFile]:
    """Tell formats by content. UniRef comes first, as in AlphaFold, and the rest by name."""
    ordered = sorted(blobs, key=lambda b: (not b.name.lower().startswith("uniref"), b.name.lower()))
    return [_classify(blob) for blob in ordered]


def _classify(blob: Blob) -> AlignmentFile:
    head, name = blob.head(), blob.name.lower()
    is_stockholm = re.match(rb"#\s*STOCKHOLM|#=G[FS] ", head, re.IGNORECASE) is not None
    if re.match(rb"Query\s", head) or (".hhr" in name[-7:] and not head.startswith((b">", b"#"))):
        role = Role.HHR
    elif name.startswith(_HMMSEARCH_NAMES) or _HMMSEARCH_CONTENT.search(head):
        role = Role.HMMSEARCH
    elif name.startswith("uniprot"):
        role = Role.SPECIES
    else:
        role = Role.PAIRED if _PAIRED_NAME.search(name) else Role.MSA
    return AlignmentFile(blob, role, is_stockholm)
