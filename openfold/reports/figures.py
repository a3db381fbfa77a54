"""Matplotlib figures as PNG bytes, with no window and no global state."""

import io
import warnings
from collections.abc import Callable
from pathlib import Path

import matplotlib.style
from matplotlib.figure import Figure

from openfold.files import atomic_write
from openfold.reports.style import INK
from openfold.reports.text import one_line

_STYLE = {
    "text.parse_math": False,  # a name with dollar signs stays text
    "font.size": 9,
    "text.color": INK,
    "axes.labelcolor": INK,
    "axes.edgecolor": "#7b8794",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_DOTS_PER_INCH = 140


def render_png(draw: Callable[[Figure], None], title: str, inches: tuple[float, float]) -> bytes:
    buffer = io.BytesIO()
    # Start from the defaults: a user's matplotlibrc could send names through LaTeX.
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure(figsize=inches, dpi=_DOTS_PER_INCH, layout="constrained")
        figure.suptitle(one_line(title, int(11 * inches[0])), fontsize=10)
        draw(figure)
        figure.savefig(buffer, format="png")
    return buffer.getvalue()


def replace_image(path: Path, image: bytes | None) -> None:
    """With no image, remove any that an earlier result left, as it would pass for this one's."""
    if image is None:
        path.unlink(missing_ok=True)
        return
    with atomic_write(path, "wb") as file:
        file.write(image)
