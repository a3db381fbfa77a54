"""A fusion runs only for the layer that it was written for, however the layer is changed."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from openfold.benchmarks.fingerprints import current_record
from openfold.execution.layer import Observer
from openfold.execution.report import announce, fusable_layers
from openfold.model import pair_transition, primitives
from openfold.model.evoformer import EvoformerStack
from openfold.model.model import AlphaFold
from openfold.model.pair_transition import PairTransition
from openfold.ops import fingerprint, precision
from openfold.ops.checking import EXACT
from openfold.ops.policy import ExecutionPolicy, set_policy
from openfold.weights.finetune import prepare_finetuning_
from tests.support import micro_config, randomize_

TRANSITION, ROW = "blocks.1.msa_transition", "blocks.0.msa_att_row"
TILED = ExecutionPolicy(chunk_size=2, blocks_per_ckpt=1)


def test_the_stock_layers_still_have_their_fusions():
    now, then = current_record()["code"], fingerprint.recorded()["code"]
    changed = sorted(name for name in now if now[name] != then.get(name))
    assert current_record() == fingerprint.recorded(), (
        f"These stock layers or ops are edited: {changed or 'their parts or options'}. They now "
        "run as written, which is right, but slower than their fusions. If you have made the same "
        "edit in openfold/execution/, run scripts/record_fingerprints.py."
    )


@pytest.fixture
def stack():
    settings = micro_config(overrides={"model.evoformer_stack.no_blocks": 2}).model.evoformer_stack
    built = randomize_(EvoformerStack(**settings)).double()
    set_policy(built, TILED)
    return built


def forward(stack):
    torch.manual_seed(0)
    inputs = torch.randn(1, 5, 7, 16).double(), torch.randn(1, 7, 7, 8).double()
    return sum(x.sin().sum() for x in stack(*(x.requires_grad_() for x in inputs)))


def results(stack, policy):
    set_policy(stack, policy)
    loss = forward(stack)
    return [loss, *torch.autograd.grad(loss, list(stack.parameters()), materialize_grads=True)]


def plain_results(stack):
    return results(stack, ExecutionPolicy("reference"))


def not_fused(stack):
    return {path: r.reason for path, (_, r) in fusable_layers(stack, EXACT).items() if r.reason}


class Doubling(primitives.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


class CalledDoubling(primitives.Linear):
    def __call__(self, input):
        return 2 * super().__call__(input)


def instance_forward(layer):
    own = layer.linear_1.forward
    layer.linear_1.forward = lambda x: 2 * own(x)


def wider_values(layer):
    layer.mha.linear_v = primitives.Linear(16, 32, bias=False).double()
    layer.mha.linear_g = primitives.Linear(16, 32).double()
    layer.mha.linear_o = primitives.Linear(32, 16).double()


# The layer, the change, and the reason that is given.
CHANGES = {
    "bias": (
        ROW,
        lambda x: setattr(x.mha.linear_q, "bias", nn.Parameter(torch.ones(16).double())),
        "mha.linear_q.bias is a tensor, not None",
    ),
    "no bias": (TRANSITION, lambda x: setattr(x.linear_2, "bias", None), "linear_2.bias is None"),
    "eps": (TRANSITION, lambda x: setattr(x.layer_norm, "eps", 0.5), "layer_norm.eps is 0.5"),
    "subclass": (
        TRANSITION,
        lambda x: setattr(x.linear_1, "__class__", Doubling),
        "linear_1.forward is tests.execution.test_routes:Doubling.forward",
    ),
    "call": (
        TRANSITION,
        lambda x: setattr(x.linear_1, "__class__", CalledDoubling),
        "linear_1 has its own __call__",
    ),
    "instance": (TRANSITION, instance_forward, "linear_1.forward is 'replaced on this instance'"),
    "other norm": (
        TRANSITION,
        lambda x: setattr(x, "layer_norm", nn.RMSNorm(16).double()),
        "layer_norm.forward is torch",
    ),
    "forward hook": (
        ROW,
        lambda x: x.mha.linear_k.register_forward_hook(lambda _, __, out: 2 * out),
        "mha.linear_k has a forward hook",
    ),
    "pre-hook": (
        ROW,
        lambda x: x.linear_z.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0]),
        "linear_z has a forward pre-hook",
    ),
    "backward hook": (
        TRANSITION,
        lambda x: x.linear_1.register_full_backward_hook(lambda _, d_in, __: (2 * d_in[0],)),
        "linear_1 has a backward hook",
    ),
    "shapes": (ROW, wider_values, "it raises RuntimeError"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_a_running_model_acts_and_turns_off_one_fusion(stack, name, caplog):
    path, change, reason = CHANGES[name]
    before = results(stack, TILED)
    change(stack.get_submodule(path))
    after = results(stack, TILED)
    assert [reason in line for line in caplog.messages] == [True]
    assert list(not_fused(stack)) == [path]
    torch.testing.assert_close(after, plain_results(stack))
    assert not torch.allclose(before[1], after[1])


PATCHES = {
    "method": (primitives.Linear, "forward", lambda self, x: 2 * F.linear(x, self.weight)),
    "library": (F, "relu", F.gelu),
    "global": (pair_transition, "F", type("Other", (), {"relu": staticmethod(F.silu)})),
    "helper's code": (precision.at_least_fp32, "__code__", (lambda dtype: dtype).__code__),
}


@pytest.mark.parametrize("name", PATCHES)
def test_patched_code_is_noticed_and_so_is_its_removal(stack, name):
    results(stack, TILED)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*PATCHES[name])
        torch.testing.assert_close(results(stack, TILED), plain_results(stack))
        set_policy(stack, TILED)
        assert TRANSITION in not_fused(stack)
    assert not not_fused(stack)


def test_a_hook_for_all_modules_acts(stack):
    def double(module, _, out):
        return 2 * out if isinstance(module, nn.Linear) else None

    before = results(stack, TILED)
    with nn.modules.module.register_module_forward_hook(double):
        after = results(stack, TILED)
        torch.testing.assert_close(after, plain_results(stack))
    assert not torch.allclose(before[0], after[0])


class Gated(PairTransition):
    def forward(self, z):
        return super().forward(z) * z.mean(-3, keepdim=True)


@pytest.mark.parametrize("how", ["hook", "subclass", "block hook"])
def test_what_only_wraps_a_layer_acts_and_keeps_its_fusion(stack, how, caplog):
    before, layer = results(stack, TILED), stack.get_submodule(TRANSITION)
    if how == "hook":
        layer.register_forward_hook(lambda _, __, update: 3 * update)
    elif how == "subclass":
        layer.__class__ = Gated
    else:
        stack.blocks[0].register_forward_hook(lambda _, __, out: (2 * out[0], out[1]))
    after = results(stack, TILED)
    assert not not_fused(stack) and not caplog.messages
    torch.testing.assert_close(after, plain_results(stack))
    assert not torch.allclose(before[0], after[0])


@pytest.mark.parametrize("blocks_per_ckpt", [None, 1, 2])
def test_a_hook_that_is_removed_before_backward_still_gives_its_gradient(stack, blocks_per_ckpt):
    linear, gradients = stack.get_submodule(TRANSITION).linear_1, []
    for policy in (ExecutionPolicy("reference"), ExecutionPolicy(blocks_per_ckpt=blocks_per_ckpt)):
        set_policy(stack, policy)
        with linear.register_forward_hook(lambda _, __, out: out.tanh()):
            loss = forward(stack)
        gradients.append(torch.autograd.grad(loss, list(stack.parameters())))
    torch.testing.assert_close(*gradients)
    assert not linear._forward_hooks and not not_fused(stack)


@pytest.mark.parametrize("path", ["blocks.0", "blocks.0.outer_product_mean", ROW])
def test_what_a_hook_has_kept_is_not_overwritten_in_inference(stack, path):
    def keep(_, inputs, outputs):
        tensors = [*inputs, *(outputs if isinstance(outputs, tuple) else [outputs])]
        kept.extend((x, x.clone()) for x in tensors)

    kept = []
    stack.get_submodule(path).register_forward_hook(keep)
    with torch.no_grad():
        forward(stack)
    assert kept and all(torch.equal(*pair) for pair in kept)


def test_lora_freezing_and_observers_keep_every_fusion(caplog):
    settings = {
        "finetune.lora_rank": 2,
        "finetune.lora_alpha": 64,
        "finetune.freeze": "*.tri_att_*",
    }
    model, seen = AlphaFold(micro_config(overrides=settings)), []
    prepare_finetuning_(model, model.config.finetune)
    stack = randomize_(model.evoformer).double()
    for name, part in stack.named_modules():
        part.register_forward_hook(Observer(lambda name, *_: seen.append(name), name))
    announce(model, model.policy, torch.device("cpu"))
    assert "27 of 27 layers fused" in caplog.text and not seen
    with FlopCounterMode(display=False):
        fused = forward(stack)
    assert {"blocks.0", "blocks.0.pair_stack.tri_mul_in"} <= set(seen)
    assert "blocks.0.msa_transition.linear_1" not in seen and len(caplog.messages) == 1
    set_policy(stack, ExecutionPolicy("reference"))
    torch.testing.assert_close(fused, forward(stack))


def test_one_line_names_the_layers_and_the_reason(stack, caplog):
    for block in stack.blocks:
        block.msa_transition.layer_norm.eps = block.pair_stack.pair_transition.layer_norm.eps = 0.5
    announce(stack, TILED, torch.device("cpu"))
    forward(stack).backward()
    assert "18 of 22 layers fused" in caplog.messages[0]
    assert caplog.messages[1:] == [
        "4 layers (msa_transition, pair_stack.pair_transition) run as written, not fused: "
        "layer_norm.eps is 0.5, not 1e-05."
    ]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_model_that_has_run_decides_for_itself(stack, clone):
    forward(stack)
    other = clone(stack)
    other.get_submodule(TRANSITION).layer_norm.eps = 0.5
    torch.testing.assert_close(results(other, TILED), plain_results(other))
    assert not not_fused(stack)


def test_a_model_that_has_run_is_freed_without_the_collector():
    stack = EvoformerStack(**micro_config().model.evoformer_stack).double()
    forward(stack).backward()
    gc.collect()
    weight = weakref.ref(stack.blocks[0].msa_transition.linear_1)
    gc.disable()
    try:
        del stack
        assert weight() is None
    finally:
        gc.enable()
