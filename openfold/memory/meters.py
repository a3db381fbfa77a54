"""Two independent ways to measure tensor memory: by watching operators, and by the allocator."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode


def size_of(*tensors: Tensor) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def trainable_bytes(module: nn.Module) -> int:
    return size_of(*(p for p in module.parameters() if p.requires_grad))


class TensorMeter(TorchDispatchMode):
    """Counts aten calls, and the bytes of the tensors they create for as long as those live.

    It works on fake tensors too. What a kernel allocates and frees inside one call is not seen.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls = 0
        self.live = 0
        self.peak = 0
        self.gradients = 0  # bytes that the caller has set apart from `live`
        self.peak_with_gradients = 0
        self._sizes: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:  # only fake tensors are asked this way, and often
            return args[0].fake_device
        result = self.run(func, args, kwargs or {})
        self.calls += 1
        if not (func.is_view or func._schema.is_mutable):
            inputs = {id(x.untyped_storage()) for x in args if isinstance(x, Tensor)}
            for tensor in result if isinstance(result, tuple | list) else [result]:
                if isinstance(tensor, Tensor) and id(tensor.untyped_storage()) not in inputs:
                    self.count(tensor)
        return result

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)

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
