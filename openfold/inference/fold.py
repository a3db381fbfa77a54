"""From a sequence to a structure, in one call."""

import logging
from pathlib import Path

from openfold.data.readers.blob import Blob
from openfold.data.readers.fasta import read_fasta
from openfold.data.sources import TemplateSource
from openfold.data.store import load_target
from openfold.errors import InputError
from openfold.files import PathLike
from openfold.inference.predictor import Predictor
from openfold.inference.targets import named_chains
from openfold.np.prediction import Prediction
from openfold.reports.structures import write_structure

logger = logging.getLogger(__name__)


def fold(
    sequence: str,
    weights: PathLike | Predictor,
    output: PathLike | None = None,
    *,
    name: str = "target",
    alignment_dir: PathLike | None = None,
    template: PathLike | None = None,
    seed: int = 0,
) -> Prediction:
    """Predict one chain, or several with `:` between them.

    Args:
        weights: A weight file, or a `Predictor` to choose settings or to load it only once.
        output: A `.pdb` or `.cif` file to write.
        alignment_dir: Holds a folder `name` (for a complex, `name_A`, `name_B`...) of alignments.
        template: A PDB or mmCIF file, or a folder of them, to use as templates.
    """
    records = read_fasta(Blob.of_text(sequence, "The sequence"))
    if len(records) > 1:
        raise InputError("Give one sequence, with ':' between the chains of a complex")
    predictor = weights if isinstance(weights, Predictor) else Predictor(weights, device="auto")
    templates = TemplateSource(Path(template), use_custom_template=True) if template else None
    if alignment_dir is None:
        logger.warning("No alignments: predicting from a single sequence is far less accurate.")
    alignments = Path(alignment_dir) if alignment_dir else None
    named = named_chains(name, records[0][1])
    chains = load_target(named, alignments, templates, predictor.config, name)
    prediction = predictor.predict(chains, seed)
    if output is not None:
        write_structure(prediction, Path(output))
    return prediction
