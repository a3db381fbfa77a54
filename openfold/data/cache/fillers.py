"""A digest of the code that fills the cache, so that an edited reader never meets old entries."""

import ast
from functools import cache
from pathlib import Path

from openfold.syntax import digest

_PACKAGE = Path(__file__).parent.parent.parent
# These put entries into the cache. All that they import counts too.
_FILLERS = ("data.cache.msas", "data.cache.structures", "data.templates.library")
# The storage has its own format version, and the others shape no entry.
_NOT_FILLERS = ("data.cache.feature_cache", "data.sources", "errors")


def _imports(tree: ast.AST, package: list[str]) -> list[str]:
    """The dotted names that a module imports, some of which are modules."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else []
            base = ".".join([*start, *filter(None, [node.module])])
            names += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return [name.removeprefix("openfold.") for name in names if name.startswith("openfold.")]


def filling_modules() -> dict[str, ast.Module]:
    found: dict[str, ast.Module] = {}
    pending = list(_FILLERS)
    while pending:
        name = pending.pop()
        path = _PACKAGE.joinpath(*name.split(".")).with_suffix(".py")
        if name not in found and name not in _NOT_FILLERS and path.is_file():
            found[name] = ast.parse(path.read_bytes())
            pending += _imports(found[name], ["openfold", *name.split(".")[:-1]])
    return dict(sorted(found.items()))


@cache
def code_digest() -> str:
    """Comments, docstrings, annotations and layout do not count."""
    return digest(*filling_modules().values())
