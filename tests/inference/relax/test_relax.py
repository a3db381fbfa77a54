import logging
import random
import re
import sys
from dataclasses import replace

import gemmi
import modelcif.reader
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from openfold.cli.main import run_command
from openfold.config import model_config
from openfold.data.readers.structure import read_structure
from openfold.errors import InputError
from openfold.inference.relax.amber import relax, relaxation_available
from openfold.inference.relax.violations import violating_residues
from openfold.np.protein import from_pdb_string
from openfold.np.residue_constants import atom_order
from openfold.reports.structures import write_structure
from tests.data.readers import respelling
from tests.reports.example_predictions import haemoglobin, part, prediction_of, protein_of
from tests.reports.test_structures import biopython_atoms, gemmi_atoms
from tests.support import require_module

openmm = require_module("openmm")
require_module("pdbfixer")


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    monkeypatch.setenv("OPENMM_CPU_THREADS", "1")


@pytest.fixture
def settings():
    return model_config("model_1").relax


def peptide(rows=slice(3, 8), torn_by=1.0):
    """A turn of a helix, whose last two residues are pulled away from the rest."""
    chain = part(haemoglobin()[0], rows)
    bond = chain.positions[-2, atom_order["N"]] - chain.positions[-3, atom_order["C"]]
    chain.positions[-2:] += torn_by * bond / np.linalg.norm(bond)
    return chain


def moves(first, second):
    """[res, 37]: how far each atom went."""
    return np.linalg.norm(first.atom_positions - second.atom_positions, axis=-1) * first.atom_mask


def test_relaxation_mends_violations_and_keeps_the_fold(settings):
    protein, random_state = protein_of([peptide()]), random.getstate()
    assert violating_residues(protein).tolist() == [False, False, True, True, False]
    relaxed = relax(protein, settings)
    assert not violating_residues(relaxed).any()
    assert 0.2 < moves(protein, relaxed)[:, atom_order["CA"]].max() < 1
    np.testing.assert_array_equal(relaxed.atom_mask, protein.atom_mask)
    assert random.getstate() == random_state


@pytest.mark.slow
def test_residues_that_still_violate_are_set_free(settings):
    protein = protein_of([peptide(torn_by=3)])
    settings.stiffness, settings.max_outer_iterations = 1000.0, 1
    try:
        after_one_round = violating_residues(relax(protein, settings)).sum()
    except InputError:
        after_one_round = np.inf
    settings.max_outer_iterations = 20
    assert violating_residues(relax(protein, settings)).sum() == 0 < after_one_round


@pytest.mark.slow
def test_restraints_hold_all_but_the_excluded_residues(settings):
    protein = protein_of([peptide(torn_by=0)])
    settings.stiffness, settings.exclude_residues = 2000.0, (4,)
    moved = moves(protein, relax(protein, settings)).max(-1)
    assert moved[:4].max() < 0.1 < 0.4 < moved[4]


@pytest.mark.slow
def test_no_bond_spans_chains_gaps_or_unknown_residues(settings):
    alpha, beta = haemoglobin()
    first = part(alpha, [2, 3, 4, 5, 6, 16, 17, 40])
    first = replace(first, sequence="SXXDKVGT", mask=first.mask.copy())
    first.mask[2] = False  # as the network leaves an unknown residue
    first.mask[1, atom_order["CB"] :] = False
    first.mask[1, atom_order["O"]] = True
    protein = protein_of([first, part(beta, slice(8, 10))])
    protein.residue_index[:] = [3, 4, 5, 6, 7, 17, 18, 41, 42, 43]
    moved = moves(protein, relax(protein, settings))
    assert moved.max() < 1
    assert (moved.max(-1) > 0).tolist() == [True, True, False, *[True] * 4, False, True, True]


@pytest.mark.slow
def test_untangling_clashes_makes_no_d_amino_acid(settings):
    protein, rng = protein_of([part(haemoglobin()[0], slice(3, 13))]), np.random.default_rng(4)
    ca = protein.atom_positions[:, 1:2]
    turns = Rotation.from_rotvec(rng.normal(0, 0.5, (10, 3))).as_matrix()
    tangled = (protein.atom_positions - ca) @ turns + 0.8 * ca + rng.normal(0, 0.5, ca.shape)
    relaxed = relax(replace(protein, atom_positions=tangled), settings).atom_positions
    neighbours = [atom_order[name] for name in ("N", "C", "CB")]
    assert np.linalg.det(relaxed[:, neighbours] - relaxed[:, 1:2]).min() > 1.5


def test_a_missing_platform_is_explained_and_the_cpu_takes_over(settings, caplog):
    loaded = [
        openmm.Platform.getPlatform(i).getName() for i in range(openmm.Platform.getNumPlatforms())
    ]
    missing = next(name for name in ("CUDA", "HIP") if name not in loaded)
    with caplog.at_level(logging.INFO, "openfold"):
        relaxed = relax(protein_of([peptide()]), settings, platform=missing)
    assert f'no registered Platform called "{missing}"' in caplog.text
    assert "Relaxed on CPU: residues with violations went from 2 to 0" in caplog.text
    assert not violating_residues(relaxed).any()


@pytest.mark.slow
def test_a_result_with_more_violations_is_refused(settings):
    settings.stiffness, settings.max_outer_iterations = 300.0, 1
    # Bonds to an unknown residue are never violations, but they do tear at its neighbours.
    chain = replace(part(haemoglobin()[0], slice(10, 15)), sequence="KAXWG")
    chain.positions[2] += 6
    protein = protein_of([chain])
    with pytest.raises(InputError, match=r"raised the residues with violations from 0 to \d"):
        relax(protein, settings)


def test_a_collapsed_chain_is_refused_at_once(settings):
    protein = protein_of([haemoglobin()[0]])
    with pytest.raises(InputError, match="not tried: 141 of 141 Cα atoms lie within 2 Å"):
        relax(replace(protein, atom_positions=0.3 * protein.atom_positions), settings)


def test_bad_input_is_named(settings):
    protein = protein_of([peptide()])
    with pytest.raises(InputError, match="not finite"):
        relax(replace(protein, atom_positions=protein.atom_positions * np.nan), settings)
    with pytest.raises(InputError, match="no two neighbouring residues"):
        relax(protein_of([part(peptide(), slice(1))]), settings)
    settings.exclude_residues = (5,)
    with pytest.raises(InputError, match=r"relax\.exclude_residues has 5"):
        relax(protein, settings)


def test_a_missing_extra_says_how_to_get_it(settings, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "openmm", None)
    monkeypatch.delitem(sys.modules, "openfold.inference.relax.minimizer", raising=False)
    assert not relaxation_available()
    with pytest.raises(InputError, match=r'pip install "\.\[relax\]"'):
        relax(protein_of([peptide()]), settings)
    assert run_command("relax", ["any.pdb"]) == 1
    assert 'pip install ".[relax]"' in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_changes_only_coordinates(tmp_path):
    prediction = prediction_of([peptide(), part(haemoglobin()[1], slice(8, 10))], chain_ids="LH")
    sources = [tmp_path / f"x_unrelaxed{suffix}" for suffix in (".pdb", ".cif")]
    for source in sources:
        write_structure(prediction, source)
    assert run_command("relax", [*map(str, sources), "--output_dir", str(tmp_path / "out")]) == 0

    for source in sources:
        before = gemmi_atoms(source)
        for read in (gemmi_atoms, biopython_atoms):
            after = read(tmp_path / "out" / f"x_relaxed{source.suffix}")
            assert [atom[:-1] for atom in after] == [atom[:-1] for atom in before]
            change = np.abs(np.subtract([a[-1] for a in after], [a[-1] for a in before])).max(0)
            assert change[:3].max() > 0.2
            assert change[3] < 1e-4
    assert not violating_residues(
        from_pdb_string((tmp_path / "out/x_relaxed.pdb").read_text())
    ).any()
    with (tmp_path / "out/x_relaxed.cif").open() as file:
        (system,) = modelcif.reader.read(file)
    assert sum(metric.mode == "local" for metric in system.model_groups[0][0].qa_metrics) == 7
    block = gemmi.cif.read(str(tmp_path / "out/x_relaxed.cif")).sole_block()
    assert set(block.find_values("_atom_site.label_asym_id")) == {"L", "H"}


@pytest.mark.slow
def test_a_failure_explains_itself_keeps_the_file_and_spares_the_others(tmp_path, capsys):
    chain = peptide()
    write_structure(prediction_of([chain]), tmp_path / "good.pdb")
    collapsed = replace(chain, positions=chain.positions * 0)
    write_structure(prediction_of([collapsed]), tmp_path / "collapsed.pdb")
    text = (tmp_path / "good.pdb").read_text()
    (tmp_path / "modified.pdb").write_text(text.replace("THR", "TPO"))
    (tmp_path / "empty.pdb").write_text("")
    before = {path: path.read_bytes() for path in sorted(tmp_path.iterdir())}

    assert run_command("relax", list(map(str, before))) == 1
    messages = capsys.readouterr().err
    assert "collapsed.pdb: Relaxation failed on CPU (" in messages
    assert "5 of its 5 residues have clashes or broken bonds" in messages
    assert "modified.pdb: residue TPO A 5" in messages
    assert "empty.pdb: holds no atoms" in messages
    assert {path: path.read_bytes() for path in before} == before
    assert set(tmp_path.iterdir()) - set(before) == {tmp_path / "good_relaxed.pdb"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["x.pdb", "x_unrelaxed.pdb"], "written twice"),
        (["x.pdb", "x_relaxed.pdb"], "both an input and an output"),
        (["x.pdb", "--set", "globals.c_z=8"], "only the relax.* settings"),
        (["x.pdb", "--set", "relax.max_outer_iterations=0"], "relax.max_outer_iterations"),
        (["x.pdb", "--set", "relax.stiffness=-1"], "relax.stiffness"),
    ],
)
def test_the_command_refuses_what_cannot_work(arguments, message, capsys):
    assert run_command("relax", arguments) == 1
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_force_field_names_are_understood_and_kept(tmp_path):
    rng = random.Random(9)
    chain = respelling.pieces(rng)[0][-5:]
    chain[1] = replace(chain[1], atoms={n: chain[1].atoms[n] for n in ("N", "CA", "C", "O")})
    chain = respelling.renamed([chain[0], replace(chain[1], name="HIS"), *chain[2:]], rng)
    chain = [replace(r, name="HIE") if r.name[0] == "H" else r for r in chain]
    water = respelling.Residue("SOL", {"OW": (90, 0, 0)})
    (tmp_path / "md.pdb").write_text(respelling.pdb_text([chain], "segments", [water]))
    assert run_command("relax", [str(tmp_path / "md.pdb")]) == 0
    before, after = (read_structure(tmp_path / n).chains["A"] for n in ("md.pdb", "md_relaxed.pdb"))
    assert after.sequence == before.sequence and (after.mask == before.mask).all()
    assert 0 < np.abs(after.positions - before.positions).max() < 3
    text = (tmp_path / "md_relaxed.pdb").read_text()
    assert " HIE " in text and not re.search("SOL|ACE", text)
