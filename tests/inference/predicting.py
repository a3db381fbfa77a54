"""Small weights, and the bundled example, for the prediction tests."""

import json

import gemmi
import numpy as np

from openfold.cli.main import run_command
from openfold.data.readers.fasta import read_fasta
from openfold.resources import EXAMPLE_DIR
from openfold.weights.saving import save_weights
from tests.weights.layouts import micro_model

GLOBIN_FASTA = EXAMPLE_DIR / "fasta" / "2gtl_D.fasta"
GLOBIN = read_fasta(GLOBIN_FASTA)[0][1]
GLOBIN_ALIGNMENTS = EXAMPLE_DIR / "val_alignments"
TEMPLATES = EXAMPLE_DIR / "template_mmcif"


def write_weights(path, multimer=False, seed=0, overrides=None):
    model = micro_model(multimer, {"model.heads.tm.enabled": True} | (overrides or {}), seed)
    save_weights(model.state_dict(), model.config, path)
    return path


def predict(fasta, weights, output, *arguments):
    """Run the command, unrelaxed. A template path goes first among `arguments`."""
    flags = ["--weights", weights, "--output_dir", output, "--skip_relaxation"]
    return run_command("predict", [str(item) for item in (fasta, *arguments, *flags)])


def read_json(path):
    return json.loads(path.read_text())


def read_chains(path):
    """(id, sequence) of each chain, by gemmi."""
    chains = gemmi.read_structure(str(path))[0]
    return [(chain.name, gemmi.one_letter_code([r.name for r in chain])) for chain in chains]


def read_atoms(path):
    """x, y, z and B-factor of each atom, by gemmi."""
    atoms = (item.atom for item in gemmi.read_structure(str(path))[0].all())
    return np.array([(*atom.pos.tolist(), atom.b_iso) for atom in atoms])
