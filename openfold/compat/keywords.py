"""The one way in which a method takes arguments that it no longer declares."""

import functools
import importlib
import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

from openfold.ops.fingerprint import see_through

_EFFECTS = "openfold.compat.retired.arguments"


def accepting(method: Callable[..., Any], retired: str) -> Callable[..., Any]:
    """`retired` names them as they followed the declared ones, with * before the keyword-only.

    None leaves an argument out. One that the method declares after all is the method's own.
    """
    signature = inspect.signature(method)
    declared = list(signature.parameters.values())
    if any(parameter.kind is not Parameter.POSITIONAL_OR_KEYWORD for parameter in declared):
        return method
    positional, _, keyword_only = (
        [name for name in part.split() if name not in signature.parameters]
        for part in retired.partition("*")
    )
    names, count = (*positional, *keyword_only), len(declared)

    @functools.wraps(method)
    def lenient(*arguments: Any, **named: Any) -> Any:
        if (len(arguments) <= count and not named) or len(arguments) > count + len(positional):
            return method(*arguments, **named)
        given = dict(zip(positional, arguments[count:], strict=False))
        given |= {name: named.pop(name) for name in names if name in named}
        used = [name for name in reversed(names) if given.get(name) is not None]
        if not used:
            return method(*arguments[:count], **named)
        call, bound = method, signature.bind(*arguments[:count], **named)
        bound.apply_defaults()
        for name in used:
            effect = getattr(importlib.import_module(_EFFECTS), name)
            call = functools.partial(effect, given[name], call)
        return call(*bound.args)

    added = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=None) for name in positional]
    added += [Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in keyword_only]
    lenient.__signature__ = signature.replace(parameters=[*declared, *added])  # type: ignore[attr-defined]
    return see_through(lenient, method)
