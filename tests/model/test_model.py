"""The whole network at a small size: layouts, recycling, dropout and execution policies."""

import copy
from dataclasses import replace

import pytest
import torch

from openfold.errors import InputError
from openfold.features import SCHEMA, pad_and_stack, select_pass
from openfold.losses.total import AlphaFoldLoss
from openfold.model.model import AlphaFold
from openfold.ops.policy import set_policy
from tests.data.made_up_chains import batch_of, made_up_chain
from tests.support import micro_config, randomize_

THREE_BLOCKS = {"model.evoformer_stack.no_blocks": 3, "data.train.subsample_templates": False}


def build(multimer=False, overrides=None, mode="train", passes=2, seed=0):
    config = micro_config(multimer, overrides=THREE_BLOCKS | (overrides or {}))
    chains = [made_up_chain(9, 20, 2, seed)] + [made_up_chain(5, 8, 1, seed + 9)] * multimer
    return randomize_(AlphaFold(config)), batch_of(chains, config, mode, passes=passes)


def gradients(model, batch, **policy):
    model = copy.deepcopy(model)
    set_policy(model, replace(model.policy, **policy))
    torch.manual_seed(0)
    AlphaFoldLoss(model.config.loss)(model(batch), select_pass(batch, -1)).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_gradients(actual, expected, tolerance=1e-4):
    assert actual.keys() == expected.keys()
    a, b = (torch.cat([g.flatten() for g in table.values()]) for table in (actual, expected))
    assert (a - b).norm() <= tolerance * b.norm()


@pytest.mark.slow
@pytest.mark.parametrize("multimer", [False, True])
def test_every_policy_gives_the_reference_gradients_with_dropout_on(multimer):
    model, batch = build(multimer)
    expected = gradients(model, batch, backend="reference", blocks_per_ckpt=None)
    for policy in [
        {"blocks_per_ckpt": None},
        {"blocks_per_ckpt": 1, "chunk_size": 4},
        {"blocks_per_ckpt": 2},
        {"checkpointed_share": 0.5},
        {"offload_activations": True},
        {"backend": "reference"},
    ]:
        assert_same_gradients(gradients(model, batch, **policy), expected)


@pytest.mark.parametrize("templates", [0, 2])
@pytest.mark.parametrize("precision", ["32", "bf16"])
def test_every_parameter_has_a_gradient_after_recycling(templates, precision):
    config = micro_config(overrides={"globals.precision": precision})
    batch = batch_of([made_up_chain(9, 1 + 9 * templates, templates)], config, passes=2)
    model = randomize_(AlphaFold(config))
    found = gradients(model, batch)
    assert found.keys() == dict(model.named_parameters()).keys()
    assert all(g.isfinite().all() and g.dtype == torch.float32 for g in found.values())


@pytest.mark.parametrize("multimer", [False, True])
def test_no_two_gradients_share_memory(multimer):
    """Clipping and accumulation work in place, and would act on such a pair twice."""
    found = gradients(*build(multimer))
    assert len({gradient.data_ptr() for gradient in found.values()}) == len(found)


@pytest.mark.parametrize("multimer", [False, True])
def test_every_module_is_called_and_its_output_left_alone(multimer):
    def keep(module, _, out):
        outputs.setdefault(module, (out, out.clone()))

    (model, batch), outputs = build(multimer), {}
    leaves = [x for x in model.modules() if isinstance(x, torch.nn.Linear | torch.nn.LayerNorm)]
    for module in leaves:
        module.register_forward_hook(keep)
    with torch.no_grad():
        model(batch)
    unread = model.extra_msa_stack.blocks[-1].named_modules() if multimer else ()
    assert outputs.keys() == set(leaves) - {x for name, x in unread if name.startswith("msa_")}
    assert all(torch.equal(*pair) for pair in outputs.values())


def test_checkpointing_recomputes_the_blocks_it_is_asked_to():
    model, batch = build(passes=1)
    calls = []
    for index, block in enumerate(model.evoformer.blocks):
        block.msa_att_row.register_forward_hook(lambda *_, index=index: calls.append(index))
    for policy, recomputed in [
        ({"blocks_per_ckpt": None}, []),
        ({"checkpointed_share": 0.5}, [1, 0]),
        ({"blocks_per_ckpt": 2}, [2, 0, 1]),
    ]:
        calls.clear()
        gradients(model, batch, **policy)
        assert calls == [0, 1, 2, *recomputed]


@pytest.mark.parametrize("batched", [True, False])
def test_upstreams_layout_gives_the_same_result(batched):
    model, batch = build(mode="predict")
    upstream = {
        name: x if SCHEMA[name].per_pass else torch.stack([x, x], -1) for name, x in batch.items()
    }
    upstream = {name: x if batched else x[0] for name, x in upstream.items()}
    upstream |= {"aatype": upstream["aatype"].int(), "no_recycling_iters": torch.ones(2)}
    with torch.no_grad():
        ours, theirs = model.eval()(batch), model(upstream)
    for name in ("final_atom_positions", "plddt", "distogram_logits"):
        assert torch.equal(theirs[name], ours[name] if batched else ours[name][0])
    frames = ours["sm"]["frames"]
    assert torch.equal(theirs["sm"]["frames"], frames if batched else frames[:, 0])


def test_a_misshapen_batch_is_explained():
    model, batch = build()
    with pytest.raises(InputError, match=r"'seq_mask' has shape \[1, 8\].*res axis"):
        model(batch | {"seq_mask": batch["seq_mask"][:, :8]})


def test_forward_changes_no_input_and_gradients_change_no_output():
    model, batch = build()
    before = copy.deepcopy(batch)
    with torch.no_grad():
        in_place = model.eval()(batch)["final_atom_positions"]
    torch.testing.assert_close(model(batch)["final_atom_positions"], in_place)
    torch.testing.assert_close(batch, before, rtol=0, atol=0)


def test_dropout_acts_only_in_training_and_has_one_switch():
    def varies(model, batch):
        with torch.no_grad():
            return not torch.equal(*(model(batch)["final_atom_positions"] for _ in range(2)))

    model, batch = build(passes=1)
    assert varies(model, batch) and not varies(model.eval(), batch)
    assert not varies(*build(overrides={"globals.dropout": False}, passes=1))


@pytest.mark.parametrize(("layer", "shared_axis"), [("tri_att_start", 1), ("tri_att_end", 2)])
def test_dropout_is_shared_by_rows_or_by_columns(layer, shared_axis):
    block = AlphaFold(micro_config()).evoformer.blocks[0].pair_stack
    torch.nn.init.ones_(getattr(block, layer).mha.linear_o.bias)  # the block's only update
    (z,) = block(torch.zeros(1, 12, 12, 8), torch.ones(1, 12, 12))
    assert z.unique().tolist() == pytest.approx([0, 1 / 0.75])
    assert not z.diff(dim=shared_axis).any() and z.diff(dim=3 - shared_axis).any()


def test_early_stopping_is_decided_for_each_sample():
    def predict(batch, tolerance):
        model.config.model.recycle_early_stop_tolerance = tolerance
        with torch.no_grad():
            return model.eval()({k: v for k, v in batch.items() if k != "true_msa"})

    model, first = build(mode="predict", passes=4)
    second = build(mode="predict", passes=4, seed=1)[1]
    both = pad_and_stack([{k: v[0] for k, v in batch.items()} for batch in (first, second)])
    assert predict(both, -1.0)["num_recycles"].tolist() == [3, 3]
    assert predict(both, 1e3)["num_recycles"].tolist() == [1, 1]
    low, high = 0.0, 100.0
    for _ in range(20):  # find a tolerance that only one of the two meets at once
        tolerance = (low + high) / 2
        together = predict(both, tolerance)
        stopped = (together["num_recycles"] == 1).sum()
        if stopped == 1:
            break
        low, high = (low, tolerance) if stopped else (tolerance, high)
    assert stopped == 1
    for index, batch in enumerate((first, second)):
        alone = predict(batch, tolerance)
        for name in ("num_recycles", "final_atom_positions", "plddt"):
            torch.testing.assert_close(together[name][index], alone[name][0], atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("precision", ["bf16", "16"])
def test_activations_are_16_bit_and_outputs_fp32(precision):
    model, batch = build(overrides={"globals.precision": precision})
    seen = set()
    for block in [*model.evoformer.blocks, *model.extra_msa_stack.blocks]:
        block.register_forward_hook(lambda _, __, out: seen.update(x.dtype for x in out))
    out = model(batch)
    assert seen == {model.policy.compute_dtype} and torch.float32 not in seen
    for name in ("final_atom_positions", "distogram_logits", "masked_msa_logits", "plddt", "pair"):
        assert out[name].dtype == torch.float32


def test_large_residue_numbers_are_not_rounded_in_bf16():
    model, batch = build(overrides={"globals.precision": "bf16"}, mode="predict")
    shifted = batch | {"residue_index": batch["residue_index"] + 1001}
    with torch.no_grad():
        assert torch.equal(model.eval()(batch)["pair"], model(shifted)["pair"])
