"""DeepMind's weights and the search databases."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from openfold.data.download import layout
from openfold.data.download.items import Item, Request, Unpacking
from openfold.data.download.unpack import join_fasta, keep_proteins, unpack_tar


@dataclass(frozen=True)
class Archive:
    """`database` is what a search flag takes, where that differs from the unpacked `target`."""

    source: str
    paths: tuple[str, ...]
    unpack: Callable[[Sequence[Path], Path], None]
    target: str
    expansion: float
    database: str | None = None

    def items(self, request: Request) -> list[Item]:
        files = tuple(request.file(self.source, path, _local_path(path)) for path in self.paths)
        return [Item(files, Unpacking(self.unpack, request.root / self.target, self.expansion))]

    def is_whole(self, root: Path) -> bool:
        marker = layout.unpacked_marker(root / _local_path(self.paths[0]))
        return marker.exists() and layout.Layout(root).has(self.target)


def _local_path(remote_path: str) -> str:
    return f"{layout.WORK}/{PurePosixPath(remote_path).name}"


_BFD = "bfd_metaclust_clu_complete_id30_c90_final_seq.sorted_opt"
_SMALL_BFD = "bfd-first_non_consensus_sequences.fasta"
_UNIPROT = "current_release/knowledgebase/complete/uniprot"

# fmt: off
PARAMS = Archive("alphafold", ("alphafold_params_2022-12-06.tar",), unpack_tar, "params", 1.0)
COLABFOLD_ENVDB = Archive(
    "colabfold", ("colabfold_envdb_202108.tar.gz",), unpack_tar, "colabfold_envdb", 600 / 118,
)
# Named as in `--NAME_database_path`.
DATABASES = {
    "uniref90": Archive(
        "uniprot", ("uniref/uniref90/uniref90.fasta.gz",),
        join_fasta, "uniref90/uniref90.fasta", 67 / 34,
    ),
    "mgnify": Archive(
        "alphafold_databases", ("v2.3/mgy_clusters_2022_05.fa.gz",),
        join_fasta, "mgnify/mgy_clusters_2022_05.fa", 120 / 67,
    ),
    "small_bfd": Archive(
        "alphafold_databases", (f"reduced_dbs/{_SMALL_BFD}.gz",),
        join_fasta, f"small_bfd/{_SMALL_BFD}", 17 / 9.6,
    ),
    "bfd": Archive(
        "alphafold_databases", (f"casp14_versions/{_BFD}.tar.gz",),
        unpack_tar, "bfd", 1800 / 272, f"bfd/{_BFD}",
    ),
    "uniref30": Archive(
        "alphafold_databases", ("v2.3/UniRef30_2021_03.tar.gz",),
        unpack_tar, "uniref30", 206 / 52.5, "uniref30/UniRef30_2021_03",
    ),
    "uniclust30": Archive(
        "alphafold_databases", ("casp14_versions/uniclust30_2018_08_hhsuite.tar.gz",),
        unpack_tar, "uniclust30", 86 / 25, "uniclust30/uniclust30_2018_08/uniclust30_2018_08",
    ),
    "uniprot": Archive(
        "uniprot", (f"{_UNIPROT}_trembl.fasta.gz", f"{_UNIPROT}_sprot.fasta.gz"),
        join_fasta, "uniprot/uniprot.fasta", 105 / 53,
    ),
    "pdb70": Archive(
        "hhsuite", ("old-releases/pdb70_from_mmcif_200401.tar.gz",),
        unpack_tar, "pdb70", 56 / 19.5, "pdb70/pdb70",
    ),
    "pdb_seqres": Archive(
        "wwpdb", ("derived_data/pdb_seqres.txt",), keep_proteins, "pdb_seqres/pdb_seqres.txt", 1.0,
    ),
}
# fmt: on


def search_arguments(root: Path) -> list[str]:
    """The flags of `openfold align` for the whole databases in a download folder."""
    arguments = []
    for name, archive in DATABASES.items():
        if archive.is_whole(root):
            arguments += [
                f"--{name}_database_path",
                str(root / (archive.database or archive.target)),
            ]
    return arguments
