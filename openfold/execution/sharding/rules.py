"""The torch functions that work on a sharded tensor's parts. Any other gathers it.

A rule takes the function and its arguments, and returns `NotImplemented` for a call that mixes
the sharded axis. It decides from whole shapes alone, so every rank decides alike.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from openfold.execution.sharding.gathering import call_gathered, name_of, writes_in_place
from openfold.execution.sharding.tensor import Sharded, part, whole
from openfold.ops.checking import isolated
from openfold.ops.wrapped import local

Rule = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
_RULES: dict[str, Rule] = {}


def dispatch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    rule = _RULES.get(name_of(func))
    result = NotImplemented if rule is None or "out" in kwargs else rule(func, args, kwargs)
    return call_gathered(func, args, kwargs) if result is NotImplemented else result


def _rule(names: str, *, in_place_too: bool = False, on_first: bool = True) -> Any:
    """With `on_first`, the rule is for calls whose first argument is sharded."""

    def register(rule: Rule) -> Rule:
        def guarded(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            applies = args and (isinstance(args[0], Sharded) or not on_first)
            return rule(func, args, kwargs) if applies else NotImplemented

        for name in names.split():
            _RULES.update(dict.fromkeys([name, f"{name}_"][: 1 + in_place_too], guarded))
        return rule

    return register


def _mapped(change: Any, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return func(*map(change, args), **{name: change(x) for name, x in kwargs.items()})


def _on_part(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The call on the first argument's part, with the others whole."""
    return _mapped(whole, partial(func, args[0].checked()), args[1:], kwargs)


def _leader(values: Sequence[Any]) -> Sharded | None:
    """The operand that stays where it is: the largest, and of equals the one cut further out."""
    sharded = (x for x in values if isinstance(x, Sharded))
    return max(sharded, key=lambda x: (x.numel(), -x.axis), default=None)


@_rule(
    "shape ndim size dim numel nelement __len__ dtype device layout element_size itemsize nbytes "
    "is_cpu is_cuda is_meta is_sparse is_nested is_floating_point is_complex __hash__"
)
def _description(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


@_rule(
    "requires_grad grad_fn is_leaf register_hook is_contiguous "
    "new_zeros new_ones new_empty new_full new_tensor"
)
def _of_the_part(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _on_part(func, args, kwargs)


@_rule("to type_as", on_first=False)
def _conversion(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = _mapped(lambda x: x.checked() if isinstance(x, Sharded) else x, func, args, kwargs)
    if not isinstance(args[0], Sharded):
        return result
    return args[0].like(result) if result.device == args[0].device else NotImplemented


@_rule(
    "float double half bfloat16 long int bool contiguous clone detach requires_grad_ "
    "zeros_like ones_like empty_like full_like bucketize"
)
def _each_value(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0].like(_on_part(func, args, kwargs))


@_rule(
    "add sub mul div true_divide pow neg abs square sqrt rsqrt exp log log1p reciprocal sign "
    "sin cos atan atan2 tanh erf floor ceil round minimum maximum clamp clip clamp_min clamp_max "
    "sigmoid relu gelu silu elu leaky_relu softplus mish lerp addcmul addcdiv masked_fill where "
    "nan_to_num isfinite isnan eq ne lt le gt ge logical_and logical_or logical_not fill zero copy "
    "__eq__ __rsub__ __rdiv__ __rtruediv__ __rpow__ __and__ __or__ __invert__",
    in_place_too=True,
    on_first=False,
)
def _broadcast(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    in_place = writes_in_place(func, kwargs)
    leader = args[0] if in_place else _leader([*args, *kwargs.values()])
    if not isinstance(leader, Sharded) or (
        name_of(func) == "where" and len(args) == 1 and not kwargs
    ):
        return NotImplemented
    for x in (*args, *kwargs.values()):  # parts of unequal axes may be equal on some ranks
        if isinstance(x, Tensor) and x.ndim >= -leader.axis:
            torch.broadcast_shapes([leader.total], [x.shape[leader.axis]])
    result = _mapped(lambda x: part(x, leader.group, leader.axis), func, args, kwargs)
    return leader if in_place else leader.like(result)


@_rule("linear layer_norm")
def _over_channels(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    channel_axes = len(args[1]) if name_of(func) == "layer_norm" else 1
    is_mixed = args[0].axis >= -channel_axes
    return NotImplemented if is_mixed else args[0].like(_on_part(func, args, kwargs))


@_rule("matmul __matmul__", on_first=False)
def _matmul(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(args) != 2 or min(x.ndim for x in args) < 2:
        return NotImplemented
    summed = dict(enumerate((-1, -2)))
    leader = _leader([x for i, x in enumerate(args) if getattr(x, "axis", None) != summed[i]])
    if leader is None:
        return NotImplemented
    a, b = (
        whole(x) if leader.axis == summed[i] else part(x, leader.group, leader.axis)
        for i, x in enumerate(args)
    )
    return leader.like(func(a, b))


def _axes(x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any], at: int, default: Any) -> Any:
    """Those that the `dim` argument names, counted from the end. None names all."""
    named = args[at] if len(args) > at else kwargs.get("dim", kwargs.get("axis", default))
    named = [named] if isinstance(named, int) else named or range(x.ndim)
    return sorted(axis % x.ndim - x.ndim for axis in named)


def _without(x: Sharded, result: Tensor, axes: Sequence[int]) -> Sharded:
    """`result` has lost these axes of `x`, unless it has as many."""
    lost = sum(axis > x.axis for axis in axes) if result.ndim < x.ndim else 0
    return x.like(result, x.axis + lost)


@_rule("softmax log_softmax cumsum amax amin any all logsumexp sum mean")
def _along_axes(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x, axes, name = args[0], _axes(args[0], args, kwargs, 1, None), name_of(func)
    if x.axis not in axes:
        return _without(x, _on_part(func, args, kwargs), axes)
    if name not in ("sum", "mean") or x.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    sums = x.group.without_spare(x.checked(), x.axis, x.total).sum(axes, keepdim=True)
    if name == "mean":
        sums = sums * (x.group.size / math.prod(x.shape[axis] for axis in axes))
    return func(x.group.gather(sums, x.axis, x.group.size), *args[1:], **kwargs)


@_rule("split chunk unbind")
def _pieces(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x = args[0]
    axes = _axes(x, args, kwargs, 1 if name_of(func) == "unbind" else 2, 0)
    if x.axis in axes:
        return NotImplemented
    return tuple(_without(x, piece, axes) for piece in _on_part(func, args, kwargs))


@_rule("gather")
def _picked(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x = args[0]
    if len(args) != 3 or x.axis in _axes(x, args, kwargs, 1, 0) or args[2].shape[x.axis] != x.total:
        return NotImplemented
    return x.like(_mapped(lambda y: part(y, x.group, x.axis), func, args, kwargs))


@_rule("cat concat stack", on_first=False)
def _joining(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    leader, stacks = _leader(args[0]), name_of(func) == "stack"
    assert leader is not None
    at = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))
    at = at % (leader.ndim + stacks) - (leader.ndim + stacks)
    if at == leader.axis and not stacks:
        return NotImplemented
    result = func([part(x, leader.group, leader.axis) for x in args[0]], *args[1:], **kwargs)
    return leader.like(result, leader.axis - (stacks and at >= leader.axis))


@_rule("pad")
def _padded(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x = args[0]
    if any(args[1][-2 * x.axis - 2 : -2 * x.axis]) or kwargs.get("mode", "constant") != "constant":
        return NotImplemented
    return x.like(_on_part(func, args, kwargs))


def _sizes(args: tuple[Any, ...]) -> list[Any]:
    return list(args[1] if len(args) == 2 and isinstance(args[1], Sequence) else args[1:])


@_rule("expand")
def _expanded(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x, sizes = args[0], _sizes(args)
    if kwargs or len(sizes) < x.ndim or sizes[x.axis] not in (-1, x.total):
        return NotImplemented
    sizes[x.axis] = -1
    return x.like(x.checked().expand(sizes))


@_rule("reshape view")
def _reshaped(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x, sizes = args[0], _sizes(args)
    if kwargs or not all(isinstance(size, int) for size in sizes) or not x.numel():
        return NotImplemented
    sizes = [x.numel() // -math.prod(sizes) if size == -1 else size for size in sizes]
    for at, size in enumerate(sizes):
        if size == x.total and math.prod(sizes[:at]) == math.prod(x.shape[: x.axis]):
            sizes[at] = local(x).shape[x.axis]
            return x.like(x.checked().reshape(sizes), at)
    return NotImplemented


_MARK = 2**31 - 1  # a prime that no real axis has
_MOST_MOVES = 4096
_moves: dict[tuple[Any, ...], list[int] | None] = {}


@_rule("__getitem__ transpose movedim moveaxis permute mT unsqueeze squeeze flatten unflatten")
def _moved(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The same call on an empty tensor with a marked axis shows where that axis goes."""
    x, index = args[0], args[-1] if isinstance(args[-1], tuple) else args[1:]
    if not all(isinstance(i, int | slice | type(...) | None) for i in index):
        return NotImplemented
    marked = list(x.shape)
    marked[x.axis] = _MARK
    if (key := (name_of(func), *marked, repr((args[1:], kwargs)))) not in _moves:
        if len(_moves) > _MOST_MOVES:
            _moves.clear()
        _moves[key] = isolated(_shape_after, func, marked, args[1:], kwargs)
    shape = _moves[key]
    if shape is None or _MARK not in shape:
        return NotImplemented
    result, at = _on_part(func, args, kwargs), shape.index(_MARK)
    if result.ndim < len(shape):  # a part of size 1 was squeezed too
        result = result.unsqueeze(at)
    return x.like(result, at)


def _shape_after(func: Any, shape: list[int], rest: Any, named: Any) -> list[int] | None:
    try:
        return list(func(torch.empty(shape, device="meta"), *rest, **named).shape)
    except (RuntimeError, IndexError):  # if the call is a mistake, it fails again on the whole
        return None
