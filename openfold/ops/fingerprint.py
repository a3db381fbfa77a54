"""Telling whether a function, and all that it reaches, is the one that fast code was written for.

`fingerprints.json` holds what the stock code gives. Comments, docstrings, annotations and layout
do not count, and neither do the versions of Python and torch.
"""

import ast
import builtins
import json
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from openfold.syntax import digest

RECORD = Path(__file__).with_name("fingerprints.json")
_LIBRARIES = ("torch", "builtins", "contextlib", "math")
_ABSENT = object()

Chain = tuple[str, ...]  # a.b.c
Lookup = tuple[Callable[[Any, str, Any], Any], Any, str, Any]  # getter, owner, name, what it gave


class StandsFor:
    """A callable that computes what its `definition` does."""

    definition: Callable[..., Any]


def see_through(wrapper: Any, inner: Callable[..., Any]) -> Any:
    """Mark a wrapper that changes no result. `functools.wraps` copies the mark, but not validly."""
    wrapper._stands_for = (wrapper, inner)
    return wrapper


def unwrapped(function: Any) -> Any:
    while (mark := getattr(function, "_stands_for", None)) and mark[0] is function:
        function = mark[1]
    return function


def name_of(function: FunctionType) -> str:
    """Where its code was written, whatever a decorator has called it since."""
    return f"{function.__globals__.get('__name__')}:{function.__code__.co_qualname}"


class _Source(NamedTuple):
    digest: str
    chains: list[Chain]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _instructions(code: CodeType) -> list[Any]:
    """What a code object does, without its line numbers."""
    return [
        (part.co_code, part.co_names, [c for c in part.co_consts if not isinstance(c, CodeType)])
        for part in _codes(code)
    ]


def _chains(node: ast.AST) -> Iterator[Chain]:
    names, inner = [], node
    while isinstance(inner, ast.Attribute):
        names.append(inner.attr)
        inner = inner.value
    if isinstance(inner, ast.Name):
        yield (inner.id, *reversed(names))
    else:
        for child in ast.iter_child_nodes(inner):
            yield from _chains(child)


@cache
def _compiled(source: bytes) -> tuple[list[CodeType], dict[int, ast.FunctionDef]]:
    tree = ast.parse(source)
    definitions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    by_line = {min([d.lineno, *(n.lineno for n in d.decorator_list)]): d for d in definitions}
    return list(_codes(compile(tree, "", "exec", dont_inherit=True))), by_line


@cache
def _source(path: str, code: CodeType) -> _Source | None:
    """None without the source, or if the file has changed since this code was loaded from it."""
    try:
        codes, definitions = _compiled(Path(path).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return None
    for other in codes:
        node = definitions.get(other.co_firstlineno)
        same_name = other.co_qualname == code.co_qualname
        if node and same_name and _instructions(other) == _instructions(code):
            chains = (chain for statement in node.body for chain in _chains(statement))
            return _Source(digest(node.args, *node.body), sorted(set(chains)))
    return None


@dataclass
class Reach:
    """A function's digest and those of the functions that it calls, as they are bound now."""

    digests: dict[str, str | None] = field(default_factory=dict)
    attributes: list[Chain] = field(default_factory=list)  # what the first one reads of `self`
    lookups: list[Lookup] = field(default_factory=list)

    def _get(self, owner: Any, name: str) -> Any:
        getter: Any = dict.get if isinstance(owner, dict) else getattr
        self.lookups.append((getter, owner, name, getter(owner, name, _ABSENT)))
        return self.lookups[-1][-1]

    def visit(self, function: FunctionType) -> str:
        name, first = name_of(function), not self.digests
        if name in self.digests:
            return name
        self.digests[name] = None
        code = self._get(function, "__code__")
        defaults = [self._get(function, "__defaults__"), self._get(function, "__kwdefaults__")]
        if source := _source(code.co_filename, code):
            local = {
                name for part in _codes(code) for name in (*part.co_varnames, *part.co_cellvars)
            }
            outer = (chain for chain in source.chains if chain[0] not in local)
            bound = [self._describe(function.__globals__, chain) for chain in outer]
            self.digests[name] = digest(source.digest, repr(defaults), *bound)
            if first:
                self.attributes = [c[1:] for c in source.chains if c[0] == "self" and c[1:]]
        return name

    def _describe(self, namespace: dict[str, Any], chain: Chain) -> str:
        value = self._get(namespace, chain[0])
        if value is _ABSENT:
            value = getattr(builtins, chain[0], None)
        for name in chain[1:]:
            if isinstance(value, ModuleType):
                value = self._get(value, name)
        value = unwrapped(self._get(value, "definition") if isinstance(value, StandsFor) else value)
        if isinstance(value, FunctionType) and not is_library(name_of(value)):
            return self.visit(value)
        if isinstance(value, set | frozenset):  # whose order differs between processes
            return repr(sorted(map(repr, value)))
        return getattr(value, "__name__", None) or repr(value)


def is_library(name: str) -> bool:
    return name.replace(":", ".").partition(".")[0] in _LIBRARIES


def unchanged(lookups: list[Lookup]) -> bool:
    now = (getter(owner, name, _ABSENT) for getter, owner, name, _ in lookups)
    return all(map(operator.is_, now, map(operator.itemgetter(3), lookups)))


_reaches: dict[FunctionType, Reach] = {}


def reach_of(function: Any) -> Reach:
    if function not in _reaches or not unchanged(_reaches[function].lookups):
        reach = Reach()
        reach.visit(function)
        _reaches[function] = reach
    return _reaches[function]


@cache
def recorded() -> dict[str, Any]:
    """The digests of stock functions under "code", and what stock layers hold under "layers"."""
    return json.loads(RECORD.read_text(encoding="utf-8"))


def first_edit(function: Any) -> str | None:
    """Names the first function, among this one and those it reaches, that is not stock."""
    for name, found in reach_of(function).digests.items():
        if found is None or found != recorded()["code"].get(name):
            module, _, short = name.partition(":")
            where = f"{short} in {module.replace('.', '/')}.py"
            if found is None:
                return f"the source of {where} is missing, or has changed since it was imported"
            return f"{where}, or a constant that it uses, is edited"
    return None
