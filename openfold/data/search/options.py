"""Where the search databases and programs are."""

from dataclasses import dataclass, fields
from pathlib import Path


@dataclass(frozen=True)
class SearchOptions:
    """A search runs when its database is given. The fields are named like the flags."""

    uniref90_database_path: Path | None = None
    mgnify_database_path: Path | None = None
    small_bfd_database_path: Path | None = None
    uniprot_database_path: Path | None = None
    bfd_database_path: Path | None = None
    uniref30_database_path: Path | None = None
    uniclust30_database_path: Path | None = None
    mmseqs_database_path: Path | None = None
    pdb70_database_path: Path | None = None
    pdb_seqres_database_path: Path | None = None
    msa_server_url: str | None = None
    hhblits_binary_path: str = "hhblits"
    hhsearch_binary_path: str = "hhsearch"
    mmseqs_binary_path: str = "mmseqs"
    cpus: int = 4
    scratch_dir: Path | None = None
    max_hits: int | None = None
    skip_pairing: bool = False

    @property
    def has_searches(self) -> bool:
        """Whether any database or server is named."""
        names = [field.name for field in fields(self) if field.name.endswith("_database_path")]
        return any(getattr(self, name) for name in [*names, "msa_server_url"])

    @property
    def pairs_on_server(self) -> bool:
        """A UniProt database pairs by species, which the server's pairing would override."""
        return bool(self.msa_server_url) and not (self.skip_pairing or self.uniprot_database_path)
