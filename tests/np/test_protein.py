import io
from dataclasses import replace

import numpy as np
import pytest
from Bio.PDB import PDBParser

from openfold.errors import InputError
from openfold.np import residue_constants as rc
from openfold.np.protein import Protein, from_pdb_string, from_prediction, ideal_atom_mask, to_pdb

PDB = """\
ATOM      1  N   GLY B   7       1.000   0.000   0.000  1.00 10.00           N
ATOM      2  CA AGLY B   7       2.000   0.000   0.000  0.30 10.00           C
ATOM      3  CA BGLY B   7       3.000   0.000   0.000  0.70 20.00           C
ATOM      4  H   GLY B   7       4.000   0.000   0.000  1.00 10.00           H
HETATM    5  N   MSE B   8       5.000   0.000   0.000  1.00 10.00           N
HETATM    6  CA  MSE B   8       6.000   0.000   0.000  1.00 10.00           C
HETATM    7  C   MSE B   8       7.000   0.000   0.000  1.00 10.00           C
ATOM      8  CA  ALA     1       8.000   0.000   0.000  1.00 10.00           C
HETATM    9  O   HOH B 101       9.000   0.000   0.000  1.00 10.00           O
HETATM   10 CA    CA B 102       9.000   9.000   0.000  1.00 10.00          CA
"""


@pytest.fixture
def protein():
    generator, aatype = np.random.default_rng(0), np.arange(21)
    mask = rc.restype_atom37_mask.copy()
    mask[20, :3] = 1
    return Protein(
        atom_positions=generator.uniform(-999, 999, (21, 37, 3)).round(3) * mask[..., None],
        aatype=aatype,
        atom_mask=mask,
        residue_index=np.arange(21) % 11 - 2,
        b_factors=generator.integers(400, size=(21, 37)) / 4 * mask,
        chain_index=27 * (aatype // 11),
    )


def test_round_trip(protein):
    protein = replace(protein, parents=["1abc_A", "2xyz_B"], parents_chain_index=[1, 1])
    read = from_pdb_string(to_pdb(protein))
    for name, value in vars(protein).items():
        np.testing.assert_array_equal(getattr(read, name), value, err_msg=name)
    assert len(from_pdb_string(to_pdb(protein), chain_id="b").aatype) == 10


def test_biopython_reads_what_is_written(protein):
    text = to_pdb(replace(protein, chain_index=protein.aatype // 11, remark="a\nATOM"), "HL")
    assert {len(line) for line in text.splitlines()} == {80}
    (model,) = PDBParser(PERMISSIVE=False).get_structure("", io.StringIO(text))
    assert [(chain.id, len(chain)) for chain in model] == [("H", 11), ("L", 10)]
    atoms, present = list(model.get_atoms()), protein.atom_mask > 0
    np.testing.assert_allclose([a.coord for a in atoms], protein.atom_positions[present], atol=1e-4)
    np.testing.assert_allclose([a.bfactor for a in atoms], protein.b_factors[present])
    assert [a.element for a in atoms[:5]] == list("NCCCO")


@pytest.mark.parametrize(
    ("field", "value", "named"),
    [
        ("atom_positions", np.nan, "coordinates"),
        ("atom_positions", -1000.0, "coordinates"),
        ("residue_index", 10_000, "residue numbers"),
        ("chain_index", 62, "chain indices"),
        ("b_factors", 1000.0, "B-factors"),
        ("aatype", 21, "residue types"),
    ],
)
def test_what_does_not_fit_the_columns_is_refused(protein, field, value, named):
    getattr(protein, field)[0] = value
    with pytest.raises(InputError, match=named):
        to_pdb(protein)


@pytest.mark.parametrize(
    "text",
    [
        PDB,
        "\ufeff" + PDB,
        PDB.replace(" ", "\xa0"),
        *(PDB.replace("\n", e) for e in ("\r\n", "\r")),
    ],
)
def test_reads_alternative_locations_modified_residues_and_blank_chains(text):
    protein = from_pdb_string(text)
    assert rc.aatype_to_str_sequence(protein.aatype) == "GXA"
    assert protein.atom_positions[:, 1, 0].tolist() == [3, 6, 8]
    assert protein.atom_mask.sum(-1).tolist() == [2, 3, 1]
    assert protein.residue_index.tolist() == [7, 8, 1]
    assert protein.chain_index.tolist() == [1, 1, 0]
    assert ideal_atom_mask(protein).sum(-1).tolist() == [4, 0, 5]


@pytest.mark.parametrize(
    ("text", "chain", "cause"),
    [
        ("", None, "no amino acids"),
        (PDB, "Z", "in chain 'Z'"),
        (PDB.replace("B   7 ", "B   7A"), None, "insertion code"),
        (f"MODEL        1\n{PDB}ENDMDL\nMODEL        2\n{PDB}ENDMDL\n", None, "one model"),
        (PDB.replace("AGLY", "\0GLY"), None, "Line 2 .* control character"),
        (PDB[:40], None, "cannot be read"),
    ],
)
def test_bad_text_is_explained(text, chain, cause):
    with pytest.raises(InputError, match=cause):
        from_pdb_string(text, chain)


def test_from_prediction(protein):
    features = {"aatype": protein.aatype, "residue_index": np.arange(21), "asym_id": np.full(21, 2)}
    result = {"final_atom_positions": protein.atom_positions, "final_atom_mask": protein.atom_mask}
    made = from_prediction({name: value[None] for name, value in features.items()}, result)
    assert to_pdb(made).splitlines()[1].startswith("ATOM      1  N   ALA B   1")
