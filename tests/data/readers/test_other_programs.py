"""Structures as other programs write them give what the archive's spelling gives."""

import gzip
import random
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from openfold.data.readers.structure import read_structure
from openfold.errors import InputError
from openfold.np.residue_constants import atom_order, atom_types
from openfold.resources import EXAMPLE_DIR
from tests.data.readers import respelling
from tests.data.readers.respelling import Residue, pdb_text, pieces
from tests.data.sample_files import OTHER, SAVED_FORMS, SEQUENCE, mmcif, pdb, write
from tests.support import shared_path

PEPTIDE = "MQIFVKTLTGKT"


@pytest.fixture
def read(tmp_path):
    return lambda content: read_structure(write(tmp_path / "model", content)).chains


def summary(chains):
    return {
        key: (chain.sequence, chain.positions.astype(float).round(3).tolist())
        for key, chain in chains.items()
    }


def sequences(chains):
    return {key: chain.sequence for key, chain in chains.items()}


def atoms_of(chain, residue):
    return {atom_types[slot] for slot in np.flatnonzero(chain.mask[residue])}


def seqres(chain, chain_id="A"):
    rows = [chain[start : start + 13] for start in range(0, len(chain), 13)]
    return "".join(
        f"SEQRES{i:4} {chain_id}{len(chain):5}  {' '.join(r.name for r in row)}\n"
        for i, row in enumerate(rows, 1)
    )


def test_respelled_structures_give_the_clean_result(read):
    for seed in range(150):
        rng = random.Random(seed)
        chains = pieces(rng)
        clean = read(pdb_text(chains))
        assert [len(chain.sequence) for chain in clean.values()] == list(map(len, chains))
        saved = SAVED_FORMS[rng.choice(list(SAVED_FORMS))](respelling.respelled_pdb(chains, rng))
        assert summary(read(saved)) == summary(clean), seed


def test_the_order_of_chains_and_solvent_changes_nothing(read):
    chains = pieces(random.Random(0))
    lines = pdb_text(chains).splitlines(keepends=True)[:-1]
    water = [
        line + "\n" for line in respelling.residue_lines(Residue("SOL", {"OW": (9, 9, 9)}), "A", 0)
    ]
    reordered = sorted(water + lines, key=lambda line: -ord(line[21]))
    assert summary(read("".join(reordered))) == summary(read("".join(lines)))


def test_gro_files(read):
    for seed in range(10):
        rng = random.Random(seed)
        chains = pieces(rng)
        text = respelling.gro_text([respelling.renamed(chain, rng) for chain in chains])
        assert summary(read(text)) == summary(read(pdb_text(chains)))
    with pytest.raises(InputError, match=r"model.*ends before its \d+ atoms"):
        read(text[:500])


@pytest.mark.parametrize(("chain_id", "segment"), [("A", ""), (" ", "PROA")])
def test_a_gap_or_a_fusion_under_one_name_is_one_chain(read, chain_id, segment):
    first, second = pieces(random.Random(1))[:2]
    lines = []
    for start, piece in ((1001, first), (5, second)):
        for number, residue in enumerate(piece, start):
            lines += respelling.residue_lines(residue, chain_id, number, segment)
        lines.append("TER")
    (chain,) = read("\n".join(lines)).values()
    assert len(chain.sequence) == len(first) + len(second)


def test_a_ter_between_bonded_residues_ends_no_chain(read):
    lines = pdb({" ": PEPTIDE}).splitlines(keepends=True)
    assert sequences(read("".join([*lines[:9], "TER\n", *lines[9:]]))) == {"A": PEPTIDE}


def test_a_chain_without_an_id_does_not_displace_chain_a(read):
    assert sequences(read(pdb({" ": SEQUENCE, "A": OTHER}))) == {"B": SEQUENCE, "A": OTHER}


def test_ids_of_two_letters_are_no_part_of_a_residue_name(read):
    text = pdb({"B": OTHER}).replace(" B  ", "EB  ")
    assert "HISEB" in text and sequences(read(text)) == {"EB": OTHER}


def test_mmcif_chains_that_share_an_author_id_go_by_their_labels(read):
    text = mmcif({"A": SEQUENCE, "Z": OTHER}).replace(" Z\n", " A\n")
    assert sequences(read(text)) == {"A": SEQUENCE, "B": OTHER}


def test_free_amino_acids_are_ligands_but_a_whole_chain_of_hetatm_is_not(read):
    chain, other = pieces(random.Random(2))[:2]
    expected = summary(read(pdb_text([chain])))
    ligands = [replace(residue, record="HETATM") for residue in other[:2]]
    assert summary(read(pdb_text([chain], solvent=ligands))) == expected
    assert summary(read(pdb_text([chain]).replace("ATOM  ", "HETATM"))) == expected


def test_the_archives_homoserine_is_no_histidine(read):
    chain = pieces(random.Random(3))[0]
    backbone = {name: chain[1].atoms[name] for name in ("N", "CA", "C", "O")}
    chain[1] = Residue("HSE", backbone | {"OD": (0, 0, 0)}, "HETATM")
    assert read(pdb_text([chain]))["A"].sequence[1] == "X"


@pytest.mark.parametrize(
    ("declared", "name", "extra", "kept"),
    [("CYS", "SEC", "SE", {"SG"}), ("LYS", "PHE", "CG", set()), ("SER", "ZZZ", "OG", set())],
)
def test_a_residue_that_differs_from_the_declared_one_leaves_no_hole(
    read, declared, name, extra, kept
):
    chain = pieces(random.Random(0))[0]
    header = seqres([*chain[:2], Residue(declared, {}), *chain[3:]])
    backbone = {atom: chain[2].atoms[atom] for atom in ("N", "CA", "C", "O")}
    chain[2] = Residue(name, backbone | {extra: (1, 2, 3)}, "HETATM")
    found = read(header + pdb_text([chain]))["A"]
    assert found.mask[:, atom_order["CA"]].all()
    assert atoms_of(found, 2) == backbone.keys() | kept


@pytest.mark.parametrize("compressed", [False, True])
def test_binary_cif_gives_what_the_text_gives(tmp_path, compressed):
    source = EXAMPLE_DIR / "mmcif/2hhb.cif"
    encoded = respelling.binary_cif(source.read_text(), compressed)
    ours = read_structure(write(tmp_path / "2hhb.bcif.gz", gzip.compress(encoded)))
    text = read_structure(source)
    assert summary(ours.chains) == summary(text.chains)
    assert replace(ours, chains={}).__dict__ == replace(text, chains={}).__dict__


def test_binary_cif_cannot_claim_endless_rows(read):
    runs = [{"kind": "RunLength"}, {"kind": "ByteArray", "type": 3}]
    column = {"name": "id", "data": {"data": np.int32([1, 2**31 - 1]).tobytes(), "encoding": runs}}
    for rows, message in ((2**31 - 1, "100 values for each byte"), (3, "longer than its column")):
        table = {"name": "_atom_site", "rowCount": rows, "columns": [column]}
        with pytest.raises(InputError, match=f"model.*{message}"):
            read(msgspec.msgpack.encode({"dataBlocks": [{"header": "x", "categories": [table]}]}))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("boltz_cif_all_x/prediction/peptide_model_0.cif", {"A": PEPTIDE}),
        ("charmm_segids/dimer.pdb", {"A": "MQIFVKTLTG", "B": "STLHLVLR"}),
        ("gromacs_solvent/solvated.pdb", {"A": "MQIFVKTLTG"}),
        ("caps/gromos.pdb", {"A": "QIFVKTLTGK"}),
        ("caps/maestro.pdb", {"A": "QIFVKTLTGK"}),
        ("rosetta_score_lines/design_0001.pdb", {"A": PEPTIDE}),
        ("binary_cif/peptide.bcif", {"A": PEPTIDE}),
        ("selenocysteine_hole/hetatm.pdb", {"A": "FKLLSHULLVTL"}),
        ("selenocysteine_hole/declared_as_cys.pdb", {"A": "FKLLSHCLLVTL"}),
        ("chromophore_atoms/fluorescent.cif", {"A": "QIFVKTKTITL"}),
    ],
)
def test_sample_files(name, expected):
    chains = read_structure(shared_path(f"data/other_programs/{name}")).chains
    assert sequences(chains) == expected
    assert all(chain.mask[:, :3].all() for chain in chains.values())


def test_a_chromophore_gives_the_backbone_of_its_first_residue():
    path = shared_path("data/other_programs/chromophore_atoms/fluorescent.cif")
    assert atoms_of(read_structure(path).chains["A"], 5) == {"N", "CA", "C", "CB"}
