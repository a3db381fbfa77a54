"""From a sequence to a structure, in one call."""

from pathlib import Path

from openfold.files import PathLike
from openfold.inference.predictor import Predictor
from openfold.np.prediction import Prediction
from openfold.reports.structures import write_structure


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
    predictor = weights if isinstance(weights, Predictor) else Predictor(weights, device="auto")
    chains = predictor.chains_of(sequence, name, alignment_dir, template)
    prediction = predictor.predict(chains, seed)
    if output is not None:
        write_structure(prediction, Path(output))
    return prediction
