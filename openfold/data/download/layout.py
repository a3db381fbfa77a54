"""Where things go in a download folder, and the training command for what is there."""

from dataclasses import dataclass
from pathlib import Path

# OpenFold's cut-off, which precedes the default CAMEO period.
MAX_TEMPLATE_DATE = "2021-10-10"

STRUCTURES = "pdb_mmcif/mmcif_files"
STRUCTURE_ARCHIVE = "pdb_mmcif.zip"
OBSOLETE = "pdb_mmcif/obsolete.dat"
ALIGNMENTS = "alignments"
ALIGNMENT_DB = "alignment_db"
DUPLICATES = "duplicate_pdb_chains.txt"
CACHES = "data_caches"
CLUSTERS = "clusters-by-entity-40.txt"
TRAIN_FILTER = "train_filter.txt"
CAMEO_STRUCTURES = "cameo/data_dir"
CAMEO_FASTA = "cameo/fasta_dir"
CAMEO_ALIGNMENTS = "cameo/alignments"
DISTILLATION_STRUCTURES = "distillation/structures"
DISTILLATION_ALIGNMENTS = "distillation/alignments"
WORK = ".download"

# The steps of a download that a folder is not whole without. Validation needs the filter, or its
# targets would be trained on.
_FILLED_BY = {
    STRUCTURES: ("structures",),
    ALIGNMENTS: ("alignments",),
    ALIGNMENT_DB: ("alignment_db",),
    TRAIN_FILTER: (TRAIN_FILTER,),
    CAMEO_ALIGNMENTS: ("cameo", "cameo alignments", TRAIN_FILTER),
    DISTILLATION_ALIGNMENTS: ("distillation",),
}


@dataclass(frozen=True)
class Layout:
    root: Path

    def has(self, name: str) -> bool:
        """Whether this is a file, or a folder with something finished in it."""
        path = self.root / name
        return path.is_file() or any(path.glob("[!.]*"))

    def names_in(self, folder: str) -> set[str]:
        return {path.name for path in (self.root / folder).glob("[!.]*")}

    def note_whole(self, part: str, is_whole: bool) -> None:
        """Remember for later runs whether files of a part are missing."""
        if is_whole:
            self._incomplete_marker(part).unlink(missing_ok=True)
        else:
            self._incomplete_marker(part).touch()

    def _incomplete_marker(self, part: str) -> Path:
        return self.root / WORK / f"{part}.incomplete"

    def _is_whole(self, name: str) -> bool:
        parts = _FILLED_BY.get(name, ())
        return self.has(name) and not any(self._incomplete_marker(p).exists() for p in parts)

    def training_arguments(self) -> list[str] | None:
        """The arguments of `openfold train`, or None unless structures and alignments are whole.

        Whatever else is not whole is left out.
        """
        indexes = (self.root / ALIGNMENT_DB).glob("*.index") if self._is_whole(ALIGNMENT_DB) else ()
        index = max(sorted(indexes), key=lambda path: path.stat().st_size, default=None)
        if not self._is_whole(STRUCTURES) or not (index or self._is_whole(ALIGNMENTS)):
            return None
        folders = [STRUCTURES, ALIGNMENT_DB if index else ALIGNMENTS, STRUCTURES]
        arguments = [*(str(self.root / name) for name in folders), "run", MAX_TEMPLATE_DATE]
        if index:
            arguments += ["--alignment_index_path", str(index)]
        for flags in self._flag_groups():
            if all(map(self._is_whole, flags.values())):
                for flag, name in flags.items():
                    arguments += [flag, str(self.root / name)]
        return arguments

    def _flag_groups(self) -> list[dict[str, str]]:
        groups = [
            {"--obsolete_pdbs_file_path": OBSOLETE},
            {"--train_chain_data_cache_path": f"{CACHES}/chain_data_cache.json"},
            {"--template_release_dates_cache_path": f"{CACHES}/mmcif_cache.json"},
            {"--cluster_file": CLUSTERS},
            {"--train_filter_path": TRAIN_FILTER},
            {"--val_data_dir": CAMEO_STRUCTURES, "--val_alignment_dir": CAMEO_ALIGNMENTS},
            {
                "--distillation_data_dir": DISTILLATION_STRUCTURES,
                "--distillation_alignment_dir": DISTILLATION_ALIGNMENTS,
            },
        ]
        # Beside a few chains, the table of duplicates would only name absent structures.
        if unpacked_marker(self.root / WORK / STRUCTURE_ARCHIVE).exists():
            groups.append({"--duplicate_chains_path": DUPLICATES})
        return groups


def unpacked_marker(archive: Path) -> Path:
    """An empty file that stands in for an archive once it is unpacked and removed."""
    return archive.with_name(f"{archive.name}.unpacked")
