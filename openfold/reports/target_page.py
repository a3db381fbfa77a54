"""The plots and the HTML page of one predicted target."""

import base64
from pathlib import Path

from openfold.np.prediction import Prediction
from openfold.reports.confidence_plots import confidence_plots
from openfold.reports.figures import replace_image
from openfold.reports.pages import write_page
from openfold.reports.scores import describe_chains
from openfold.reports.style import CHAIN_COLOURS, PLDDT_BANDS
from openfold.reports.viewer import confidence_view


def write_target_report(name: str, prediction: Prediction, stem: str | Path) -> Path:
    """Write `<stem>_{plddt,pae,coverage}.png` and `<stem>.html`, and return the page's path.

    `name` is only shown, so it may be any text.
    """
    plots = confidence_plots(name, prediction)
    for kind in ("plddt", "pae", "coverage"):
        replace_image(Path(f"{stem}_{kind}.png"), plots.get(kind))
    page = Path(f"{stem}.html")
    write_page(
        "target.html",
        page,
        title=name,
        viewer=confidence_view(prediction),
        facts=_facts(prediction),
        cards=_cards(prediction),
        plots={kind: base64.b64encode(image).decode() for kind, image in plots.items()},
        bands=PLDDT_BANDS,
        chains=describe_chains(prediction),
        chain_colours=CHAIN_COLOURS,
    )
    return page


def _facts(prediction: Prediction) -> list[str]:
    facts = [f"{len(prediction.plddt):,} residues"]
    if len(prediction.chain_ids) > 1:
        facts.append(f"{len(prediction.chain_ids)} chains")
    if prediction.weights:
        facts.append(f"weights {prediction.weights}")
    if prediction.seed is not None:
        facts.append(f"seed {prediction.seed}")
    return facts


def _cards(prediction: Prediction) -> dict[str, str]:
    cards = {"Mean pLDDT": f"{prediction.mean_plddt:.1f}"}
    for label, score in (("pTM", prediction.ptm), ("ipTM", prediction.iptm)):
        if score is not None:
            cards[label] = f"{score:.2f}"
    cards["Ranking score"] = f"{prediction.ranking_score:.3g}"
    if prediction.msa is not None:
        cards["MSA sequences"] = f"{len(prediction.msa):,}"
    cards["Recycles"] = str(prediction.recycles)
    return cards
