import copy

import pytest
import torch

from openfold.errors import InputError
from openfold.features import select_pass
from openfold.losses.total import AlphaFoldLoss
from openfold.weights.finetune import merged_state_dict, prepare_finetuning_
from openfold.weights.loading import load_model, read_weights
from openfold.weights.saving import save_weights
from tests.data.made_up_chains import batch_of, made_up_chain
from tests.weights.layouts import assert_same_state, micro_model


def prepared(**finetune):
    settings = {f"finetune.{key}": value for key, value in finetune.items()}
    model = micro_model(overrides=settings | {"data.common.max_recycling_iters": 0})
    prepare_finetuning_(model, model.config.finetune)
    return model


def trainable(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


def test_freeze_takes_modules_and_wildcards():
    model = prepared(freeze=["evoformer", "*.tri_att_*", "aux_heads.plddt.linear_3.bias"])
    assert trainable(model) == {
        name
        for name in model.state_dict()
        if not name.startswith("evoformer.")
        and "tri_att" not in name
        and name != "aux_heads.plddt.linear_3.bias"
    }


@pytest.mark.parametrize(
    ("finetune", "cause"),
    [
        ({"freeze": ["evo"]}, "'evo' matches no parameter.*evoformer, structure_module"),
        ({"freeze": ["*"]}, "nothing is left to train"),
        ({"lora_rank": 2, "lora_targets": ["*.layer_norm"]}, "nothing is left to train"),
    ],
)
def test_patterns_that_cannot_be_meant_are_refused(finetune, cause):
    with pytest.raises(InputError, match=cause):
        prepared(**finetune)


def test_adapters_start_as_no_change_and_skip_what_is_frozen():
    model = prepared(lora_rank=2, freeze=["structure_module"])
    assert all(n.startswith("evoformer.") and ".lora_" in n for n in trainable(model))
    merged = merged_state_dict(model.state_dict(), model.config)
    assert_same_state(merged, micro_model().state_dict())


def test_adapters_neither_follow_nor_move_the_global_generator():
    states = []
    for seed in (1, 2):
        model = micro_model(overrides={"finetune.lora_rank": 2})
        before = torch.manual_seed(seed).get_state()
        prepare_finetuning_(model, model.config.finetune)
        assert torch.equal(torch.get_rng_state(), before)
        states.append(model.state_dict())
    assert_same_state(*states)


def test_the_update_is_scaled_by_alpha_over_rank_and_stays_fp32():
    layer = prepared(lora_rank=2, lora_alpha=6.0).evoformer.linear
    update, base = layer.parametrizations.weight[0], layer.parametrizations.weight.original
    update.lora_up.data.fill_(0.3)
    expected = base + 3 * update.lora_up @ update.lora_down
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(layer.weight, expected)


@pytest.mark.slow
def test_lora_learns_keeps_the_base_and_exports_the_same_structure(tmp_path):
    model = prepared(lora_rank=2, lora_alpha=4.0)
    before = copy.deepcopy(model.state_dict())
    batch = batch_of([made_up_chain(12, 8, 1, 0)], model.config)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    losses = []
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(AlphaFoldLoss(model.config.loss)(model(batch), select_pass(batch, -1)))
        losses[-1].backward()
        optimizer.step()
    assert (torch.stack(losses).diff() < 0).all()
    changed = {k for k, tensor in model.state_dict().items() if not torch.equal(tensor, before[k])}
    assert changed == trainable(model)  # so the fused layers pass gradients to their adapters

    save_weights(model.state_dict(), model.config, tmp_path / "merged.safetensors")
    assert read_weights(tmp_path / "merged.safetensors").config.finetune.lora_rank == 0
    merged = load_model(tmp_path / "merged.safetensors")
    assert merged.state_dict().keys() == micro_model().state_dict().keys()
    with torch.no_grad():
        ours, theirs = (net(batch)["final_atom_positions"] for net in (model, merged))
    assert torch.equal(ours, theirs)
