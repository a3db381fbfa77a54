"""The colours that plots and pages share."""

from typing import NamedTuple


class Band(NamedTuple):
    low: int
    high: int
    colour: str
    label: str


# The bands and colours that the AlphaFold Protein Structure Database made familiar.
PLDDT_BANDS = (
    Band(90, 100, "#0053d6", "Very high"),
    Band(70, 90, "#65cbf3", "Confident"),
    Band(50, 70, "#ffdb13", "Low"),
    Band(0, 50, "#ff7d45", "Very low"),
)

# How far, in Å, a Cα lies from its true place. The last band has no upper end.
ERROR_BANDS = (
    Band(0, 1, "#2166ac", "under 1"),
    Band(1, 2, "#4fc3c7", "1–2"),
    Band(2, 4, "#f2d13d", "2–4"),
    Band(4, 8, "#f58231", "4–8"),
    Band(8, 8, "#c2183c", "over 8"),
)

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, PINK, SKY, RED = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#56b4e9",
    "#d55e00",
)
CHAIN_COLOURS = (BLUE, ORANGE, GREEN, PINK, SKY, RED)
GREY = "#a9b2bd"
INK = "#1f2933"
RUN_COLOURS = (*CHAIN_COLOURS, INK)
