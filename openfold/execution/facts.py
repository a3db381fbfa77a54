"""What a layer's method depends on: the code it reaches, its parts, their options and hooks."""

from collections.abc import Collection, Iterator
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn.modules import module as torch_module
from torch.nn.utils import parametrize

from openfold.execution.layer import Observer
from openfold.ops import fingerprint
from openfold.ops.fingerprint import Lookup, name_of, unwrapped

HOOK_TABLES = {
    "_forward_hooks": "a forward hook",
    "_forward_pre_hooks": "a forward pre-hook",
    "_backward_hooks": "a backward hook",
    "_backward_pre_hooks": "a backward pre-hook",
}
# Every fusion reads these from the layer, so they may have any value.
_FREE_OPTIONS = {
    *("no_heads", "scale", "starting", "outgoing", "fuse_projection_weights"),
    *("opm_first", "msa_is_read", "tri_mul_first", "msa_dropout", "dropout"),
}
_NOT_MATHS = ("policy", "training")
_ABSENT = object()


def global_hooks() -> list[tuple[str, Any]]:
    return [
        (kind, hook)
        for table, kind in HOOK_TABLES.items()
        for hook in getattr(torch_module, f"_global{table}").values()
        # torch's FLOP counter and memory tracker only watch.
        if getattr(hook, "__module__", None) != "torch.utils.module_tracker"
    ]


def detour(module: nn.Module) -> str | None:
    """What calling a module does beside running its `forward`."""
    for table, kind in HOOK_TABLES.items():
        if not all(isinstance(hook, Observer) for hook in vars(module)[table].values()):
            return f"has {kind}"
    for kind, _ in global_hooks():
        return f"has {kind} that is set for all modules"
    for name in ("__call__", "_call_impl"):
        if getattr(type(module), name) is not getattr(nn.Module, name) or name in vars(module):
            return f"has its own {name}"
    return None


def parametrized_shape(module: nn.Module, name: str) -> tuple[int, ...]:
    original = getattr(module.parametrizations[name], "original", None)  # type: ignore[index]
    return tuple((getattr(module, name) if original is None else original).shape)


class Facts:
    """`found` holds what must equal the record, by dotted path. `sizes` holds what may vary.

    It follows `self.a.b` through the code, which is all that stock layers need: any other code
    has another fingerprint anyway. The parts in `leaves` are called as they are, so are not read.
    """

    def __init__(self, layer: nn.Module, function: Any, leaves: Collection[str] = ()) -> None:
        self.name = function.__qualname__
        self.found: dict[str, str] = {}
        self.sizes: list[Any] = []
        self.functions: list[FunctionType] = []
        self.lookups: list[Lookup] = []
        self._skipped, self._visited = {*_NOT_MATHS, *leaves}, set[tuple[int, Any]]()
        self._read(layer, function, "")

    def _read(self, module: nn.Module, function: Any, prefix: str) -> None:
        if (id(module), function) in self._visited:
            return
        self._visited.add((id(module), function))
        reach = fingerprint.reach_of(function)
        if function not in self.functions:
            self.functions.append(function)
            self.lookups += reach.lookups
        for chain in reach.attributes:
            if chain[0] not in self._skipped:
                self._follow(module, chain, prefix)

    def _follow(self, module: nn.Module, chain: tuple[str, ...], prefix: str) -> None:
        name, path = chain[0], prefix + chain[0]
        if parametrize.is_parametrized(module, name):  # a fusion reads the tensor through it
            self.found[path] = "a tensor"
            self.sizes.append(parametrized_shape(module, name))
            return
        value = self._member(module, name)
        if isinstance(value, nn.Module):
            if not chain[1:] and (extra := detour(value)):
                self.found[path] = extra
            self._follow(value, chain[1:] or ("forward",), f"{path}.")
        elif isinstance(value, FunctionType):
            self.found[path] = name_of(value)
            self._read(module, value, prefix)
        elif isinstance(value, Tensor):
            is_plain = type(value) in (Tensor, nn.Parameter, FakeTensor)
            self.found[path] = "a tensor" if is_plain else f"a {type(value).__name__}"
            self.sizes.append(tuple(value.shape))
        elif name in _FREE_OPTIONS and isinstance(value, int | float):
            self.sizes.append(value)
        elif value is not _ABSENT:
            is_simple = isinstance(value, int | float | str | tuple | None)
            self.found[path] = repr(value) if is_simple else f"a {type(value).__name__}"

    def _member(self, module: nn.Module, name: str) -> Any:
        own = vars(module)
        if name in own:
            return "replaced on this instance" if isinstance(own[name], FunctionType) else own[name]
        if (inherited := getattr(type(module), name, _ABSENT)) is not _ABSENT:
            self.lookups.append((getattr, type(module), name, inherited))
            return unwrapped(inherited)
        tables = (own[table] for table in ("_parameters", "_buffers", "_modules"))
        return next((table[name] for table in tables if name in table), _ABSENT)

    def _differences(self) -> Iterator[str | None]:
        """An edit of stock code comes first, since it explains whatever else that code reads."""
        code = fingerprint.recorded()["code"]
        own = [self.functions[0], *(f for f in self.functions if name_of(f) in code)]
        yield from map(fingerprint.first_edit, own)
        stock = fingerprint.recorded()["layers"].get(self.name, {})
        for path, found in self.found.items():
            if path not in stock:
                yield f"{path} {found}" if found.startswith("has ") else f"{path} is {found}"
            elif found != stock[path]:
                yield f"{path} is {found}, not {stock[path]}"

    def first_difference(self) -> str | None:
        """How this layer differs from the stock one, or None if in no way that a fusion ignores."""
        return next(filter(None, self._differences()), None)
