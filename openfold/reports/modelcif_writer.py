"""A prediction as ModelCIF: entities, atoms, and pLDDT, pTM and ipTM as quality metrics."""

from collections.abc import Iterator
from typing import IO

import ihm
import modelcif
import modelcif.dumper
import modelcif.model
import modelcif.protocol
import numpy as np
from modelcif import qa_metric

from openfold import __version__
from openfold.np import residue_constants as rc
from openfold.np.prediction import Prediction
from openfold.reports.scores import describe_chains
from openfold.reports.text import ascii_line

# The library quotes text as Python does, which is wrong in CIF for these two.
_QUOTABLE = str.maketrans({'"': "'", "\\": "/"})

_SOFTWARE = modelcif.Software(
    name="OpenFold",
    classification="model building",
    description="Structure prediction with the AlphaFold2 network",
    location=None,
    version=__version__,
)


# The library writes each metric's `name`, and its docstring as the description.
class _ResiduePlddt(qa_metric.Local, qa_metric.PLDDT):
    """Predicted lDDT-CA of a residue"""

    name = "pLDDT"
    software = _SOFTWARE


class _MeanPlddt(qa_metric.Global, qa_metric.PLDDT):
    """Mean predicted lDDT-CA"""

    name = "pLDDT"
    software = _SOFTWARE


class _Ptm(qa_metric.Global, qa_metric.PTM):
    """Predicted TM-score"""

    name = "pTM"
    software = _SOFTWARE


class _Iptm(qa_metric.Global, qa_metric.IpTM):
    """Predicted TM-score of the interfaces"""

    name = "ipTM"
    software = _SOFTWARE


def write_modelcif(prediction: Prediction, file: IO[str]) -> None:
    """The B-factor column is `prediction.protein.b_factors`; the metrics are always pLDDT."""
    chains = _asym_units(prediction)
    # The chain and the position in it, from 1, of every residue.
    residues = [
        chain.residue(position + 1)
        for chain in chains
        for position in range(len(chain.entity.sequence))
    ]
    model = modelcif.model.AbInitioModel(modelcif.Assembly(chains), name="Predicted structure")
    for atom in _atoms(prediction, residues):
        model.add_atom(atom)
    model.qa_metrics.extend(_metrics(prediction, residues))

    sequences = modelcif.data.DataGroup(dict.fromkeys(chain.entity for chain in chains))
    protocol = modelcif.protocol.Protocol()
    protocol.steps.append(modelcif.protocol.ModelingStep(sequences, model, software=_SOFTWARE))

    system = modelcif.System(title="OpenFold prediction")
    system.protocols.append(protocol)
    system.model_groups.append(modelcif.model.ModelGroup([model], name="Prediction"))
    modelcif.dumper.write(file, [system])


def _asym_units(prediction: Prediction) -> list[modelcif.AsymUnit]:
    """A unit for each chain; chains with one sequence share an entity."""
    alphabet = ihm.LPeptideAlphabet()
    entities: dict[str, modelcif.Entity] = {}
    units = []
    for index, chain in enumerate(describe_chains(prediction)):
        sequence = chain["sequence"]
        # The prefix keeps a name such as "." or "data_x" from being read as CIF syntax.
        details = ascii_line(f"Chain {chain['id']} {chain['name'] or ''}", 200).translate(_QUOTABLE)
        if sequence not in entities:
            components = [alphabet["UNK" if letter == "X" else letter] for letter in sequence]
            entities[sequence] = modelcif.Entity(components, description=details)
        numbers = prediction.protein.residue_index[prediction.chain_index == index].tolist()
        units.append(
            modelcif.AsymUnit(
                entities[sequence],
                details=details,
                id=chain["id"],
                auth_seq_id_map=dict(enumerate(numbers, start=1)),
            )
        )
    return units


def _atoms(
    prediction: Prediction, residues: list[modelcif.Residue]
) -> Iterator[modelcif.model.Atom]:
    protein = prediction.protein
    for row, residue in enumerate(residues):
        for slot in np.flatnonzero(protein.atom_mask[row] > 0.5):
            name = rc.atom_types[slot]
            x, y, z = (round(value, 3) for value in protein.atom_positions[row, slot].tolist())
            yield modelcif.model.Atom(
                asym_unit=residue.asym,
                seq_id=residue.seq_id,
                atom_id=name,
                type_symbol=name[0],
                x=x,
                y=y,
                z=z,
                biso=round(float(protein.b_factors[row, slot]), 2),
                occupancy=1.0,
            )


def _metrics(
    prediction: Prediction, residues: list[modelcif.Residue]
) -> Iterator[qa_metric.MetricMode]:
    yield _MeanPlddt(round(prediction.mean_plddt, 2))
    if prediction.ptm is not None:
        yield _Ptm(float(prediction.ptm))
    if prediction.iptm is not None:
        yield _Iptm(float(prediction.iptm))
    for residue, plddt in zip(residues, prediction.plddt.tolist(), strict=True):
        yield _ResiduePlddt(residue, round(plddt, 2))
