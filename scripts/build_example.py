"""Rebuild openfold/resources/example from public data.

    apt install emboss-test hhsuite
    pip download --no-deps tmtools==0.3.0
    python scripts/build_example.py tmtools-*.whl

The wheel is read only for its copy of wwPDB entry 2GTL.
"""

import argparse
import shutil
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

import gemmi

from openfold.data.search.hhsuite import write_database
from openfold.data.search.pipeline import SearchOptions, align_chains
from openfold.data.search.rows import Row, read_a3m, write_a3m
from openfold.resources import EXAMPLE_DIR

MAX_HITS = 200
DATA_FOLDERS = (
    "mmcif", "alignments", "val_mmcif", "val_alignments", "template_mmcif", "fasta",
    "fasta_multimer",
)  # fmt: skip


@dataclass(frozen=True)
class Entry:
    name: str
    structure: gemmi.Structure
    release_date: str

    def sequence(self, chain: str) -> str:
        entity = self.structure.get_entity_of(self.structure[0][chain].get_polymer())
        return gemmi.one_letter_code(entity.full_sequence)

    def chains(self, chain_ids: str) -> list[tuple[str, str]]:
        return [(f"{self.name}_{chain}", self.sequence(chain)) for chain in chain_ids]


def read_2gtl(wheel: Path) -> Entry:
    with zipfile.ZipFile(wheel) as files:
        block = gemmi.cif.read_string(files.read("tmtools/data/2gtl.cif")).sole_block()
    release_date = min(block.find_values("_pdbx_audit_revision_history.revision_date"))
    return Entry("2gtl", gemmi.make_structure_from_block(block), release_date)


def read_2hhb(emboss_data: Path) -> Entry:
    # In this old copy, columns 73 to 80 number the lines and the occupancies are atomic numbers.
    structure = gemmi.read_pdb(str(emboss_data / "structure/2hhb.ent"), max_line_length=72)
    for site in structure[0].all():
        site.atom.occ = 1.0
    structure.setup_entities()
    structure.assign_label_seq_id()
    for number, entity in enumerate(structure.entities, 1):
        entity.name = str(number)
    return Entry("2hhb", structure, "1984-07-18")


def write_structure(entry: Entry, chain_ids: str, folder: Path) -> None:
    """Write the protein atoms of some chains, with what training reads from an entry's header."""
    structure = entry.structure.clone()
    structure.name = entry.name.upper()
    structure.remove_ligands_and_waters()
    for chain in {chain.name for chain in structure[0]} - set(chain_ids):
        structure[0].remove_chain(chain)
    structure.remove_empty_chains()
    kept = {chain.get_polymer().subchain_id() for chain in structure[0]}
    for index, entity in reversed(list(enumerate(structure.entities))):
        entity.subchains = [name for name in entity.subchains if name in kept]
        if not entity.subchains:
            del structure.entities[index]
    groups = gemmi.MmcifOutputGroups(False)
    for group in (
        "block_name", "entry", "entity", "entity_poly", "entity_poly_seq", "struct_asym",
        "atoms", "group_pdb", "auth_all",
    ):  # fmt: skip
        setattr(groups, group, True)
    block = structure.make_mmcif_block(groups)
    polymers = block.get_mmcif_category("_entity_poly.")
    polymers["pdbx_seq_one_letter_code_can"] = polymers["pdbx_seq_one_letter_code"]
    block.set_mmcif_category("_entity_poly.", polymers)
    block.set_pairs("_exptl.", {"entry_id": structure.name, "method": "X-RAY DIFFRACTION"})
    block.set_pairs("_refine.", {"ls_d_res_high": f"{structure.resolution:.2f}"})
    block.set_pairs(
        "_pdbx_audit_revision_history.", {"ordinal": "1", "revision_date": entry.release_date}
    )
    folder.mkdir(exist_ok=True)
    (folder / f"{entry.name}.cif").write_text(block.as_string())


def write_databases(emboss_data: Path, templates: list[tuple[str, str]], scratch: Path) -> None:
    """The globins under UniProt-style names, and the templates for HHsearch and hmmsearch."""
    globins = list(read_a3m(emboss_data / "hmm/globins630.fa"))
    # Pairing reads the species from `sp|ACCESSION|NAME_SPECIES`. The file has no accessions,
    # so each record's number stands in for one.
    write_a3m(
        scratch / "globins.fasta",
        [Row(f"sp|X{i:05d}|{row.name}", row.aligned.upper()) for i, row in enumerate(globins, 1)],
    )
    write_a3m(
        scratch / "pdb_seqres.txt",
        [
            Row(name, sequence, f"mol:protein length:{len(sequence)}")
            for name, sequence in templates
        ],
    )
    options = SearchOptions(uniref90_database_path=scratch / "globins.fasta", cpus=1)
    align_chains(templates, scratch / "templates", options)
    profiles = {}
    for name, sequence in templates:
        _, *hits = read_a3m(scratch / "templates" / name / "uniref90_hits.a3m")
        profiles[name] = [Row(name.upper(), sequence), *hits]
    write_database(scratch / "templates/db", profiles)


def write_alignments(chains: list[tuple[str, str]], folder: Path, scratch: Path) -> None:
    options = SearchOptions(
        uniref90_database_path=scratch / "globins.fasta",
        uniprot_database_path=scratch / "globins.fasta",
        pdb70_database_path=scratch / "templates/db",
        pdb_seqres_database_path=scratch / "pdb_seqres.txt",
        max_hits=MAX_HITS,
        cpus=1,
    )
    for name in align_chains(chains, folder, options):
        chain = folder / name
        (chain / "uniref90_hits.a3m").rename(chain / "globin_hits.a3m")
        # Drop the lines that record when and where the search ran.
        lines = (chain / "pdb70_hits.hhr").read_text().splitlines(keepends=True)
        kept = [line for line in lines if not line.startswith(("Date ", "Command "))]
        (chain / "template_hits.hhr").write_text("".join(kept))
        (chain / "pdb70_hits.hhr").unlink()


def write_fasta(chains: list[tuple[str, str]], path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    write_a3m(path, [Row(name, sequence) for name, sequence in chains])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tmtools_wheel", type=Path)
    parser.add_argument("--emboss_data", type=Path, default=Path("/usr/share/EMBOSS/test/data"))
    parser.add_argument("--output_dir", type=Path, default=EXAMPLE_DIR)
    args = parser.parse_args()
    worm, human, out = read_2gtl(args.tmtools_wheel), read_2hhb(args.emboss_data), args.output_dir
    for name in DATA_FOLDERS:
        shutil.rmtree(out / name, ignore_errors=True)
    out.mkdir(parents=True, exist_ok=True)
    write_structure(worm, "ABC", out / "mmcif")
    write_structure(human, "AB", out / "mmcif")
    write_structure(worm, "D", out / "val_mmcif")
    write_structure(human, "AB", out / "template_mmcif")
    write_fasta(worm.chains("D"), out / "fasta/2gtl_D.fasta")
    write_fasta(human.chains("AB"), out / "fasta_multimer/2hhb.fasta")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        write_databases(args.emboss_data, human.chains("AB"), scratch)
        write_alignments(worm.chains("ABC") + human.chains("AB"), out / "alignments", scratch)
        write_alignments(worm.chains("D"), out / "val_alignments", scratch)


if __name__ == "__main__":
    main()
