"""Two independent ways to measure tensor memory: by watching operators, and by the allocator."""

import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class TensorMeter(TorchDispatchMode):
    """Counts aten calls, and the bytes of the tensors they create for as long as those live.

    It works on fake tensors too. What a kernel allocates and frees inside one call is not seen.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls = 0
        self.live = 0
        self.peak = 0
        self.gradients = 0  # of parameters; not part of `live` or `peak`
        self.peak_with_gradients = 0
        self._sizes: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace == "prim":  # a fake tensor being asked for its device
            return result
        self.calls += 1
        if not (func.is_view or func._schema.is_mutable):
            inputs = {id(x.untyped_storage()) for x in args if isinstance(x, Tensor)}
            for tensor in result if isinstance(result, tuple | list) else [result]:
                if isinstance(tensor, Tensor) and id(tensor.untyped_storage()) not in inputs:
                    self.count(tensor)
        return result

    def count(self, *tensors: Tensor) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if id(storage) not in self._sizes:
                self._sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._release, id(storage)).atexit = False
                self.live += storage.nbytes()
        self.peak = max(self.peak, self.live)
        self.peak_with_gradients = max(self.peak_with_gradients, self.live + self.gradients)

    def _release(self, key: int) -> None:
        self.live -= self._sizes.pop(key, 0)

    def set_gradients_apart(self, parameters: Iterable[Tensor]) -> None:
        """Discard each gradient as it arrives, and count its bytes under `gradients`."""

        def move(parameter: Tensor) -> None:
            parameter.grad = None
            self.gradients += parameter.numel() * parameter.element_size()

        for parameter in parameters:
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(move)


def allocator_peak(work: Callable[[], object], device: torch.device) -> int:
    """The most bytes that real tensors take during `work`, above what they took before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))
