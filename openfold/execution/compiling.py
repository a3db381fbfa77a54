"""`globals.compile`: the blocks and the methods marked `@compilable` go to torch.compile."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from openfold.ops.policy import ExecutionPolicy
from openfold.settings.legacy import say_once

Method = TypeVar("Method", bound=Callable[..., Any])

# One graph for each kind of block, with and without gradients, for each shape.
_VARIANTS = 256
_failed: set[Callable[..., Any]] = set()


def replays_graphs(policy: ExecutionPolicy, module: nn.Module) -> bool:
    """Only in training: a replay overwrites the last one's results, which a prediction returns."""
    return policy.compile and policy.cuda_graphs and module.training


@functools.cache
def _compiled(function: Callable[..., Any], cuda_graphs: bool) -> Callable[..., Any]:
    """Modules of one kind share a graph, because their parameters are inputs to it.

    Sizes are fixed: symbolic ones make tracing several times slower, and tile loops pin them.
    """
    from torch._inductor import list_mode_options

    limits = torch._dynamo.config
    limits.recompile_limit = max(limits.recompile_limit, _VARIANTS)
    # With torch's own random numbers, dropout is the eager code's, so the two can be compared.
    options = list_mode_options("reduce-overhead" if cuda_graphs else "default")
    return torch.compile(function, dynamic=False, options=options | {"fallback_random": True})


def as_policy_says(
    function: Callable[..., Any], policy: ExecutionPolicy, module: nn.Module
) -> Callable[..., Any]:
    """`function`, compiled if the policy asks for that and the compiler manages it."""
    if not policy.compile or torch.compiler.is_compiling():
        return function

    def run(*arguments: Any, **named: Any) -> Any:
        if function not in _failed:
            try:
                return _compiled(function, replays_graphs(policy, module))(*arguments, **named)
            except torch._dynamo.exc.TorchDynamoException as error:
                cause = getattr(error, "inner_exception", error)
                fault = str(cause).strip().partition("\n")[0]
            # A mistake in the code itself is raised here, with its plain traceback.
            result = function(*arguments, **named)
            _failed.add(function)
            say_once(f"{function.__qualname__} runs uncompiled, as torch.compile says: {fault}")
            return result
        return function(*arguments, **named)

    return run


def compilable(method: Method) -> Method:
    """For a method of a `PolicyModule` that runs no stack. Stacks compile each block themselves."""

    @functools.wraps(method)
    def run(module: Any, *arguments: Any, **named: Any) -> Any:
        return as_policy_says(method, module.policy, module)(module, *arguments, **named)

    return run  # type: ignore[return-value]


def begin_replay(model: nn.Module) -> None:
    """Let CUDA graphs reuse the memory of the last forward and backward."""
    for parameter in model.parameters():
        # Autograd takes a first gradient as it comes, and so in a graph's memory.
        if parameter.grad is not None and not hasattr(parameter.grad, "_outlives_replays"):
            parameter.grad = parameter.grad.clone()
            parameter.grad._outlives_replays = True  # type: ignore[attr-defined]
    torch.compiler.cudagraph_mark_step_begin()
