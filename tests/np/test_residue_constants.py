import subprocess
import sys

import numpy as np
import pytest
from Bio.Data.PDBData import protein_letters_3to1

from openfold.np import residue_constants as rc
from tests.support import require_module


def test_alphabets():
    assert {name: protein_letters_3to1[name] for name in rc.resnames[:20]} == rc.restype_3to1
    assert (rc.restype_num, rc.atom_type_num, rc.resname_to_idx["UNK"]) == (20, 37, 20)
    ours = [rc.MAP_HHBLITS_AATYPE_TO_OUR_AATYPE[rc.HHBLITS_AA_TO_ID[c]] for c in "ACWBZUJOX-"]
    assert "".join(rc.restypes_with_x_and_gap[i] for i in ours) == "ACWDECXXX-"


@pytest.mark.parametrize("name", rc.resnames[:20])
def test_atoms_and_bonds_agree_with_the_chemical_component_dictionary(name):
    info = require_module("biotite.structure.info")
    atoms = set(rc.residue_atoms[name])
    bonds = {frozenset(pair) for pair in info.bonds_in_residue(name)}
    assert atoms == {atom for pair in bonds for atom in pair if atom[0] != "H"} - {"OXT"}
    ours = {frozenset(bond[:2]) for bond in rc.ideal_distances(name) if bond.length < 1.9}
    assert ours == {pair for pair in bonds if pair <= atoms}


def test_distance_bounds():
    bounds = rc.make_atom14_dists_bounds(overlap_tolerance=1.5, bond_length_tolerance_factor=10)
    lower, upper = bounds["lower_bound"][0], bounds["upper_bound"][0]  # alanine: N CA C O CB
    assert (lower[0, 1], upper[1, 0]) == pytest.approx((1.459 - 0.2, 1.459 + 0.2))
    assert (lower[0, 3], upper[0, 3]) == pytest.approx((1.55 + 1.52 - 1.5, 1e10))
    assert not lower[5:].any()


def test_sequence_to_onehot():
    onehot = rc.sequence_to_onehot("ARZ", rc.restype_order_with_x, map_unknown_to_x=True)
    np.testing.assert_array_equal(onehot, np.eye(21)[[0, 1, 20]])
    assert rc.sequence_to_onehot("", rc.restype_order).shape == (0, 20)
    with pytest.raises(ValueError, match="not residues"):
        rc.sequence_to_onehot("Ar", rc.restype_order_with_x, map_unknown_to_x=True)
    with pytest.raises(KeyError):
        rc.sequence_to_onehot("Z", rc.restype_order_with_x)


def test_works_from_any_folder_and_loads_no_torch(tmp_path):
    script = (
        "import sys; from openfold.np import protein, residue_constants as rc;"
        "print(rc.make_atom14_dists_bounds()['stddev'].any(), 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.split() == ["True", "False"]
