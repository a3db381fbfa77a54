import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from Bio.PDB import PDBIO, MMCIFParser, Select
from Bio.SeqUtils import seq1
from torch.nn.functional import one_hot

from openfold.data.store import load_target
from openfold.errors import InputError
from openfold.inference.fold import fold
from openfold.inference.predictor import Predictor
from openfold.np import residue_constants as rc
from openfold.resources import EXAMPLE_DIR
from openfold.weights.loading import load_model
from openfold.weights.saving import save_weights
from tests.inference.predicting import GLOBIN, GLOBIN_ALIGNMENTS, read_chains, write_weights
from tests.support import REPOSITORY, skip_for_lack_of

PEPTIDE = "MKVLAAGIWHE"


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_weights(tmp_path_factory.mktemp("weights") / "small.safetensors")


def positions(prediction):
    return prediction.protein.atom_positions


def test_fold_goes_from_a_pasted_sequence_to_a_file(weights, tmp_path, caplog):
    prediction = fold("mkvla agiwhe\n", weights, tmp_path / "out.cif")
    assert read_chains(tmp_path / "out.cif") == [("A", PEPTIDE)]
    assert prediction.pae.shape == (11, 11) and 0 < prediction.ptm < 1 and prediction.iptm is None
    assert prediction.ranking_score == pytest.approx(prediction.mean_plddt)
    assert "No alignments" in caplog.text


@pytest.mark.parametrize("sequence", ["G", "MXUV"])
def test_the_shortest_and_oddest_sequences_fold(sequence, weights):
    assert positions(fold(sequence, weights)).shape == (len(sequence), 37, 3)


@pytest.mark.slow
def test_the_seed_alone_decides_the_result(weights):
    predictor = Predictor(weights)
    chains = load_target([("2gtl_D", GLOBIN)], GLOBIN_ALIGNMENTS, None, predictor.config)
    first, other, again = (predictor.predict(chains, seed) for seed in (3, 4, 3))
    assert np.array_equal(positions(first), positions(again))
    assert np.abs(positions(first) - positions(other)).max() > 0.01
    assert len(first.msa) == len(chains[0].msa) > 1


@pytest.mark.parametrize(("tolerance", "recycles"), [(-1.0, 3), (1e-9, 3), (1e3, 1)])
def test_recycling_stops_once_the_structure_has_settled(tolerance, recycles, weights):
    settings = {
        "data.common.max_recycling_iters": 3,
        "model.recycle_early_stop_tolerance": tolerance,
    }
    assert fold(PEPTIDE, Predictor(weights, settings)).recycles == recycles


def test_a_complex_keeps_its_order_and_ranks_by_its_interface(tmp_path):
    weights = write_weights(tmp_path / "multimer.safetensors", multimer=True)
    prediction = fold("MKVLA:GSW:MKVLA", weights, tmp_path / "out.pdb")
    assert read_chains(tmp_path / "out.pdb") == [("A", "MKVLA"), ("B", "GSW"), ("C", "MKVLA")]
    assert prediction.ranking_score == pytest.approx(0.8 * prediction.iptm + 0.2 * prediction.ptm)
    assert fold("MKVLA", weights).iptm is None


def test_monomer_weights_see_a_chain_break_as_a_gap(weights):
    near, far = (fold("MKVLA:GSW", Predictor(weights, chain_gap=gap)) for gap in (2, 200))
    assert far.chain_ids == ("A", "B")
    assert far.protein.residue_index.tolist() == [1, 2, 3, 4, 5, 1, 2, 3]
    assert np.abs(positions(near) - positions(far)).max() > 0.01


def test_bf16_is_near_fp32_but_not_the_same(weights):
    full, half = (fold(PEPTIDE, Predictor(weights, {"globals.precision": p})) for p in (32, "bf16"))
    assert 0 < np.abs(full.plddt - half.plddt).max() < 2


def test_a_result_that_is_not_finite_is_an_error(weights, tmp_path):
    model = load_model(weights)
    model.evoformer.linear.bias.data[0] = math.nan
    save_weights(model.state_dict(), model.config, tmp_path / "nan.safetensors")
    with pytest.raises(InputError, match=r"nan\.safetensors predicts values that are not finite"):
        fold(PEPTIDE, tmp_path / "nan.safetensors")


def test_a_device_that_is_not_there_is_explained(weights):
    with pytest.raises(InputError, match="device 'cuda:99' cannot be used"):
        Predictor(weights, device="cuda:99")


def upstream_batch(residues):
    """A single-row MSA, with `residues` as the template, built without our data pipeline."""
    aatype = torch.tensor([rc.restype_order[seq1(residue.resname)] for residue in residues])
    length = len(aatype)
    atoms, mask = torch.zeros(length, 37, 3), torch.zeros(length, 37)
    for index, residue in enumerate(residues):
        for atom in residue:
            atoms[index, rc.atom_order[atom.id]] = torch.from_numpy(atom.coord)
            mask[index, rc.atom_order[atom.id]] = 1
    letters, zero = one_hot(aatype, 23).float(), torch.zeros(length, 1)
    no_rows = torch.zeros(1, length)
    batch = {
        "aatype": aatype,
        "residue_index": torch.arange(length),
        "seq_mask": torch.ones(length),
        "target_feat": torch.cat([zero, letters[:, :21]], -1),
        "msa_feat": torch.cat([letters, zero, zero, letters, zero], -1)[None],
        "msa_mask": torch.ones(1, length),
        "extra_msa": no_rows.long(),
        "extra_msa_mask": no_rows,
        "extra_has_deletion": no_rows,
        "extra_deletion_value": no_rows,
        "template_aatype": aatype[None],
        "template_all_atom_positions": atoms[None],
        "template_all_atom_mask": mask[None],
        "template_mask": torch.ones(1),
    }
    return {name: torch.stack([value, value], -1) for name, value in batch.items()}


@pytest.mark.slow
def test_a_custom_template_informs_as_alphafold_defines_it(weights, tmp_path):
    structure = MMCIFParser(QUIET=True).get_structure("", EXAMPLE_DIR / "mmcif" / "2hhb.cif")
    residues = list(structure[0]["B"])[:28]

    class Fragment(Select):
        def accept_residue(self, residue):
            return any(residue is other for other in residues)

    writer = PDBIO()
    writer.set_structure(structure)
    writer.save(str(tmp_path / "my model.pdb"), Fragment())
    sequence = "".join(seq1(residue.resname) for residue in residues)

    predictor = Predictor(weights, {"data.predict.masked_msa_replace_fraction": 0.0})
    with torch.no_grad():
        plain = load_model(weights, {"globals.backend": "reference"})
        expected = plain(upstream_batch(residues))["final_atom_positions"].numpy()
    informed = fold(sequence, predictor, template=tmp_path / "my model.pdb")
    assert np.abs(positions(informed) - expected).max() < 2e-3
    assert np.abs(positions(fold(sequence, predictor)) - expected).max() > 0.5


UNDER_A_MEMORY_CAP = """
import re, resource, sys
import numpy as np
from openfold.errors import InputError
from openfold.inference.fold import fold
from openfold.inference.predictor import Predictor

predictor = Predictor(sys.argv[1], {"globals.backend": "reference"}, memory_budget=10**13)
before = fold("MKVLA", predictor)
used = int(re.search(r"VmData:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + 400 * 2**20, resource.RLIM_INFINITY))
assert len(fold("MKVLA" * 70, predictor).plddt) == 350
try:
    fold("MKVLA" * 1000, predictor)
except InputError as error:
    print(error)
assert np.array_equal(fold("MKVLA", predictor).plddt, before.plddt)
"""


@pytest.mark.slow
def test_running_out_of_memory_is_retried_smaller_then_reported(weights):
    if sys.platform != "linux":
        skip_for_lack_of("only Linux enforces a limit on a process's data")
    command = [sys.executable, "-c", UNDER_A_MEMORY_CAP, weights]
    result = subprocess.run(command, capture_output=True, text=True, cwd=REPOSITORY, timeout=600)
    assert result.returncode == 0, result.stderr
    second_target = result.stderr.split("No alignments")[2]
    assert "ran out of memory; trying smaller tiles" in second_target
    assert "5,000 residues do not fit in the memory of cpu" in result.stdout
