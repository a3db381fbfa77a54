"""A GPU's rules without a GPU. Fake CPU tensors stand for the device, meta ones for the host."""

import math
import re
import traceback
import warnings
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import openfold
from openfold.execution import stacks

aten = torch.ops.aten
_PACKAGE = str(Path(openfold.__file__).parent)
_AUTOCAST = torch._C.DispatchKey.AutocastCPU
_READ_ON_THE_HOST = {Tensor.cpu, Tensor.numpy}
# Their CUDA kernels read a size or an error code back. `item` and `bool` end in the first.
_WAITING_OPS = {
    *("_local_scalar_dense", "nonzero", "masked_select", "_unique2", "unique_dim", "equal"),
    *("repeat_interleave", "bincount", "_linalg_svd", "_linalg_eigh", "_linalg_check_errors"),
}


class Fault(AssertionError):
    pass


def _listed_for_cuda(macro):
    """From the header that torch's own CUDA autocast is built from."""
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    body = header.partition(f"#define {macro}(_)")[2].partition("\n\n")[0]
    found = re.findall(r"_\((\w+)(?:, (\w+))?\)", body)
    assert found
    return [getattr(getattr(aten, name), overload or "default") for name, overload in found]


def _widened(op, unless_dtype_given):
    names = [argument.name for argument in op._schema.arguments]

    def kernel(*args, **kwargs):
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_AUTOCAST)):
            if not (unless_dtype_given and (dict(zip(names, args)) | kwargs).get("dtype")):  # noqa: B905
                args = tree_map_only(Tensor, lambda x: x.float() if _is_narrow(x) else x, args)
            return op(*args, **kwargs)

    return kernel


def _is_narrow(x):
    return x.dtype in (torch.float16, torch.bfloat16)


@contextmanager
def cuda_autocast_lists():
    """CUDA's autocast runs ops in fp32 that the CPU's leaves alone, such as sum and softmax."""
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for macro, optional in (("AT_FORALL_FP32", False), ("AT_FORALL_FP32_SET_OPT_DTYPE", True)):
            for op in _listed_for_cuda(macro):
                library.impl(op, _widened(op, optional), "AutocastCPU")
        yield


def _caller():
    frames = [f for f in traceback.extract_stack() if f.filename.startswith(_PACKAGE)]
    return frames[-1].name if frames else "outside"


def _on_device(x):
    return isinstance(x, FakeTensor) and x.fake_device.type == "cpu"


class _Operators(TorchDispatchMode):
    def __init__(self, waits):
        super().__init__()
        self.waits = waits
        self.activation_size = math.inf  # inside a block, that of its smaller input

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if func is torch.ops.prim.device.default:
            return args[0].fake_device
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, FakeTensor)]
        on_host = [x for x in tensors if not _on_device(x)]
        is_copy = name in ("_to_copy", "copy_")
        if on_host and not is_copy and len(on_host) < len(tensors):
            raise Fault(f"{_caller()} gives {name} a tensor that was made without its device")
        to_device = kwargs.get("device") == torch.device("cpu") or len(on_host) < len(tensors)
        blocking = not (kwargs.get("non_blocking") or any(x is True for x in args[2:]))
        indices = tree_leaves(args[1]) if name in ("index", "index_put_", "index_put") else []
        by_mask = any(x is not None and x.dtype == torch.bool for x in indices)
        reads = not on_host and (name in _WAITING_OPS or by_mask)
        if reads or (is_copy and on_host and to_device and blocking):
            self.waits.append(_caller())
        if name == "_local_scalar_dense":
            return 1
        if on_host and name == "_to_copy" and to_device:  # torch refuses to copy from meta
            return torch.empty_like(args[0], dtype=kwargs.get("dtype"), device="cpu")
        result = func(*args, **kwargs)
        for x in tree_leaves(result):
            is_wide = isinstance(x, Tensor) and x.dtype == torch.float32 and x.ndim > 3
            if is_wide and x.numel() >= self.activation_size:
                raise Fault(f"{name} gives {_caller()} an fp32 activation {list(x.shape)}")
        return result


class _Functions(TorchFunctionMode):
    """What never reaches an operator. A result that is read on the host is all ones."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is Tensor.backward:  # which would otherwise run outside all function modes
            with self:
                return torch.autograd.graph._engine_run_backward(
                    args[:1], (torch.ones_like(args[0]),), False, False, (), True, True
                )
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if func in _READ_ON_THE_HOST and _on_device(args[0]):
            self.waits.append(_caller())
            shape, dtype = args[0].shape, args[0].dtype
            with _really():
                return func(torch.ones(shape, dtype=dtype, device="cpu"))
        if tensors and not any(isinstance(x, FakeTensor) for x in tensors):
            with _really():
                return func(*args, **kwargs)
        from_values = func in (torch.tensor, torch.as_tensor) and kwargs.get("device") is not None
        # A `Table` is copied once on real tensors.
        if (from_values or func is Tensor.new_tensor) and _caller() != "beside":
            self.waits.append(_caller())
        return func(*args, **kwargs)


@contextmanager
def _really():
    with torch.utils._python_dispatch._disable_current_modes(), unset_fake_temporarily():
        yield


def _watch_blocks(patch, operators):
    call = stacks._call_block

    def watched(block, recompute, overwrite, *tensors):
        operators.activation_size = min(x.numel() for x in tensors[: len(tensors) // 2])
        try:
            return call(block, recompute, overwrite, *tensors)
        finally:
            operators.activation_size = math.inf

    patch.setattr(stacks, "_call_block", watched)


@contextmanager
def cuda_rules(monkeypatch):
    """Inside `as_on_a_gpu`. It gives a list of the functions that wait for the device, in order."""
    waits = []
    operators = _Operators(waits)
    with monkeypatch.context() as patch, cuda_autocast_lists():
        _watch_blocks(patch, operators)
        patch.setattr(FakeTensor, "tolist", lambda x: x.cpu().tolist())  # not one number at a time
        with torch.device("meta"), operators, _Functions(waits):
            yield waits
