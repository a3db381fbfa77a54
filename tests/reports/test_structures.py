from dataclasses import replace

import gemmi
import modelcif.reader
import numpy as np
import pytest
from Bio.PDB import MMCIFParser, PDBParser

from openfold.errors import InputError
from openfold.np import residue_constants as rc
from openfold.reports.structures import write_structure
from tests.reports.example_predictions import MARKUP, haemoglobin, part, prediction_of


@pytest.fixture(scope="module")
def prediction():
    """Chains L, H and a copy of L, out of alphabetical order, with an unknown residue."""
    alpha, beta = (part(chain, slice(12)) for chain in haemoglobin())
    beta = replace(beta, sequence="X" + beta.sequence[1:], mask=beta.mask.copy())
    beta.mask[0] = False
    copy = replace(alpha, positions=alpha.positions + 30)
    return prediction_of([alpha, beta, copy], chain_ids=("L", "H", "a"))


def expected_atoms(prediction):
    protein = prediction.protein
    return [
        (
            prediction.chain_ids[protein.chain_index[row]],
            protein.residue_index[row],
            rc.resnames[protein.aatype[row]],
            rc.atom_types[slot],
            rc.atom_types[slot][0],
            [*protein.atom_positions[row, slot], round(float(prediction.plddt[row]), 2)],
        )
        for row, slot in np.argwhere(protein.atom_mask)
    ]


def gemmi_atoms(path):
    return [
        (c.name, r.seqid.num, r.name, a.name, a.element.name, [*a.pos.tolist(), a.b_iso])
        for c in gemmi.read_structure(str(path))[0]
        for r in c
        for a in r
    ]


def biopython_atoms(path):
    parser = MMCIFParser() if path.suffix == ".cif" else PDBParser(PERMISSIVE=False)
    return [
        (c.id, r.id[1], r.resname, a.name, a.element, [*a.coord, a.bfactor])
        for c in parser.get_structure("", path)[0]
        for r in c
        for a in r
    ]


@pytest.mark.parametrize("suffix", [".pdb", ".cif"])
@pytest.mark.parametrize("read", [gemmi_atoms, biopython_atoms])
def test_other_programs_read_back_the_same_atoms(prediction, tmp_path, suffix, read):
    write_structure(prediction, path := tmp_path / f"model{suffix}")
    found, expected = read(path), expected_atoms(prediction)
    assert [atom[:-1] for atom in found] == [atom[:-1] for atom in expected]
    np.testing.assert_allclose([a[-1] for a in found], [a[-1] for a in expected], atol=6e-4)


@pytest.mark.parametrize("suffix", [".pdb", ".cif"])
def test_subtracting_plddt_changes_the_b_factors(prediction, tmp_path, suffix):
    write_structure(prediction, path := tmp_path / f"model{suffix}", subtract_plddt=True)
    assert gemmi_atoms(path)[0][-1][-1] == pytest.approx(100 - prediction.plddt[0], abs=0.006)


def test_modelcif_has_entities_and_quality_metrics(prediction, tmp_path):
    write_structure(prediction, path := tmp_path / "model.cif", subtract_plddt=True)
    with path.open() as file:
        (system,) = modelcif.reader.read(file)
    assert [(unit.id, unit.entity._id) for unit in system.asym_units] == [
        ("L", "1"),
        ("H", "2"),
        ("a", "1"),
    ]
    metrics = system.model_groups[0][0].qa_metrics
    assert {m.type: m.value for m in metrics if m.mode == "global"} == pytest.approx(
        {"pLDDT": prediction.mean_plddt, "pTM": 0.78, "ipTM": 0.68}, abs=0.006
    )
    local = [m for m in metrics if m.mode == "local"]
    assert [m.residue.asym.id for m in local] == list("L" * 12 + "H" * 12 + "a" * 12)
    assert [m.value for m in local] == pytest.approx(prediction.plddt, abs=0.006)


@pytest.mark.parametrize("name", [MARKUP, "a\n;\nloop_\n_atom_site.id 1", "x' \" y", "data_x", "."])
def test_a_name_cannot_change_a_modelcif_file(prediction, tmp_path, name):
    write_structure(prediction, plain := tmp_path / "plain.cif")
    write_structure(replace(prediction, chain_names=(name,) * 3), named := tmp_path / "named.cif")
    assert named.read_bytes().isascii()
    assert gemmi_atoms(named) == gemmi_atoms(plain)
    assert len(biopython_atoms(named)) == len(gemmi_atoms(plain))
    details = gemmi.cif.read(str(named)).sole_block().find_values("_struct_asym.details")
    shown = " ".join(name.replace("é蛋", "??").replace('"', "'").replace("\\", "/").split())
    assert details.str(0) == f"Chain L {shown}"


def test_long_chain_ids_need_modelcif(prediction, tmp_path):
    prediction = replace(prediction, chain_ids=("A", "AA", "AB"))
    with pytest.raises(InputError, match=r"model.pdb.*--cif_output"):
        write_structure(prediction, tmp_path / "model.pdb")
    assert not list(tmp_path.iterdir())
    write_structure(prediction, tmp_path / "model.cif")
    assert gemmi_atoms(tmp_path / "model.cif")[-1][0] == "AB"


def test_what_cannot_be_written_leaves_no_file(prediction, tmp_path):
    with pytest.raises(InputError, match=r"ends in \.pdb or \.cif"):
        write_structure(prediction, tmp_path / "model.xyz")
    broken = replace(prediction.protein, atom_positions=prediction.protein.atom_positions * np.nan)
    with pytest.raises(InputError, match="not finite"):
        write_structure(prediction.with_protein(broken), tmp_path / "model.cif")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "changes",
    [{"plddt": np.zeros(3)}, {"pae": np.zeros((36, 3))}, {"msa": np.zeros(36)}, {"chain_ids": "A"}],
)
def test_a_prediction_refuses_parts_that_do_not_fit(prediction, changes):
    with pytest.raises(ValueError, match=r"has shape|does not count"):
        replace(prediction, **changes)
