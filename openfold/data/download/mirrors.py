"""The servers that the data comes from, and how users replace them."""

from collections.abc import Iterable
from urllib.parse import quote

from openfold.data.download.client import base_url
from openfold.errors import InputError

# Each source's base URLs, tried in order.
PUBLIC_SOURCES: dict[str, tuple[str, ...]] = {
    "openproteinset": ("https://openfold.s3.amazonaws.com",),
    "pdb_snapshot": ("https://pdbsnapshots.s3.amazonaws.com/20220103/pub/pdb",),
    "wwpdb": ("https://files.wwpdb.org/pub/pdb", "https://ftp.ebi.ac.uk/pub/databases/pdb"),
    "clusters": ("https://cdn.rcsb.org/resources/sequence/clusters",),
    "cameo": ("https://www.cameo3d.org",),
    "alphafold": ("https://storage.googleapis.com/alphafold",),
    "alphafold_databases": ("https://storage.googleapis.com/alphafold-databases",),
    "uniprot": (
        "https://ftp.ebi.ac.uk/pub/databases/uniprot",
        "https://ftp.uniprot.org/pub/databases/uniprot",
    ),
    "hhsuite": ("https://wwwuser.gwdguser.de/~compbiol/data/hhsuite/databases/hhsuite_dbs",),
    "colabfold": ("https://opendata.mmseqs.org/colabfold",),
}


class Mirrors:
    """`NAME=URL` replaces one source; a bare `URL` replaces every other one with `URL/NAME`."""

    def __init__(self, overrides: Iterable[str] = ()) -> None:
        named: dict[str, list[str]] = {}
        roots = []
        for override in overrides:
            name, equals, url = override.partition("=")
            if not equals or "/" in name:
                roots.append(base_url(override, "--mirror"))
            elif name in PUBLIC_SOURCES:
                named.setdefault(name, []).append(base_url(url, "--mirror"))
            else:
                raise InputError(
                    f"--mirror: no source is named '{name}'. Sources: {', '.join(PUBLIC_SOURCES)}."
                )
        self.bases = {
            name: tuple(named.get(name) or [f"{root}/{name}" for root in roots] or public)
            for name, public in PUBLIC_SOURCES.items()
        }

    def urls(self, source: str, path: str) -> tuple[str, ...]:
        return tuple(f"{base}/{quote(path)}" for base in self.bases[source])
