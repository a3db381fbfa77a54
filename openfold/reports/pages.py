"""Self-contained HTML pages. Templates escape every value; scripts and styles are inlined."""

import base64
import hashlib
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from openfold.files import atomic_write
from openfold.reports.text import one_line


def write_page(
    template: str, path: Path, title: str, viewer: dict[str, Any] | None, **values: Any
) -> None:
    """Fill a template of `assets/`. `viewer` is what `viewer.js` draws, if anything."""
    scripts = [_asset("3Dmol-min.js"), _asset("viewer.js")] if viewer else []
    page = (
        _environment()
        .get_template(template)
        .render(
            title=one_line(title),
            viewer=viewer,
            scripts=scripts,
            script_sources=" ".join(map(_script_source, scripts)) or "'none'",
            viewer_licence=_asset("3Dmol-min.js.LICENSE.txt"),
            **values,
        )
    )
    with atomic_write(path, "wb") as file:
        file.write(page.encode("utf-8", "replace"))


@cache
def _asset(name: str) -> str:
    return resources.files("openfold.reports").joinpath("assets", name).read_text(encoding="utf-8")


@cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def _script_source(script: str) -> str:
    """The page's security policy lets only scripts with these digests run, and loads nothing."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
