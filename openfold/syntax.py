"""A digest of what Python source says, the same on every version of Python.

Bytecode and `ast.dump` both change between versions. This leaves out empty fields, which is how
new versions extend the tree, and all that cannot change a result.
"""

import ast
import hashlib
from typing import Any

_NO_EFFECT = {"annotation", "returns", "type_comment", "type_ignores", "kind", "ctx"}


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _spelt_out(node: Any) -> str:
    if isinstance(node, list | tuple):
        return f"[{','.join(_spelt_out(item) for item in node if not _is_docstring(item))}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = (
        f"{name}={_spelt_out(value)}"
        for name, value in ast.iter_fields(node)
        if name not in _NO_EFFECT and value is not None and value != []
    )
    return f"{type(node).__name__}({','.join(fields)})"


def digest(*parts: ast.AST | str) -> str:
    return hashlib.sha256(_spelt_out(parts).encode()).hexdigest()[:16]
