"""The modules that ESMFold, AlphaFlow and FrameDiff import, called as they call them."""

import pytest
import torch
from openfold.utils.rigid_utils import Rigid

from openfold.model.embedders import ExtraMSAEmbedder, InputEmbedder, RecyclingEmbedder
from openfold.model.evoformer import EvoformerStack, ExtraMSAStack
from openfold.model.heads import AuxiliaryHeads, PerResidueLDDTCaPredictor
from openfold.model.pair_transition import PairTransition
from openfold.model.primitives import LayerNorm, Linear
from openfold.model.structure_module import InvariantPointAttention, StructureModule
from openfold.model.triangular_attention import (
    TriangleAttentionEndingNode,
    TriangleAttentionStartingNode,
)
from openfold.model.triangular_multiplicative_update import (
    TriangleMultiplicationIncoming,
    TriangleMultiplicationOutgoing,
)
from tests.support import micro_config, randomize_


def random_frames(*shape):
    return Rigid.from_tensor_7(torch.randn(*shape, 7), normalize_quats=True)


@pytest.mark.parametrize("leading", [(), (2,), (2, 3)])
def test_pair_layers_take_any_leading_axes_and_a_chunk_size(leading):
    z, mask = torch.randn(*leading, 5, 5, 8), torch.ones(*leading, 5, 5, dtype=torch.bool)
    first = (0,) * len(leading)
    for layer, options in [
        (TriangleAttentionStartingNode(8, 4, 2, inf=1e9), {"chunk_size": 2}),
        (TriangleAttentionEndingNode(8, 4, 2, inf=1e9), {"chunk_size": None}),
        (TriangleMultiplicationOutgoing(8, 8), {}),
        (TriangleMultiplicationIncoming(8, 8), {}),
        (PairTransition(8, 2), {"chunk_size": 1}),
    ]:
        update = randomize_(layer)(z, mask=mask, **options)
        assert update.shape == z.shape
        torch.testing.assert_close(update[first], layer(z[first]))


def test_the_ending_node_is_the_starting_node_on_the_transpose():
    start, end = TriangleAttentionStartingNode(8, 4, 2), TriangleAttentionEndingNode(8, 4, 2)
    end.load_state_dict(randomize_(start).state_dict())
    z = torch.randn(5, 5, 8)
    torch.testing.assert_close(end(z), start(z.transpose(0, 1)).transpose(0, 1))


def test_invariant_point_attention_is_invariant():
    ipa = randomize_(InvariantPointAttention(8, 4, 4, 2, 3, 2))
    s, z, frames = torch.randn(2, 6, 8), torch.randn(2, 6, 6, 4), random_frames(2, 6)
    out = ipa(s, z, frames, torch.ones(2, 6))
    moved = ipa(s, z, random_frames(2, 1).compose(frames), torch.ones(2, 6))
    torch.testing.assert_close(moved, out, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(ipa(s, z, random_frames(2, 6), torch.ones(2, 6)), out, atol=1e-2)


def test_structure_module_takes_esmfolds_config_and_parameter_names():
    settings = dict(micro_config().model.structure_module) | {"inf": 1e5}
    del settings["is_multimer"]
    trained, fresh = randomize_(StructureModule(**settings)).eval(), StructureModule(**settings)
    old_names = {k.replace("_points.linear", "_points"): v for k, v in trained.state_dict().items()}
    assert "ipa.linear_q_points.weight" in old_names
    fresh.eval().load_state_dict(old_names)
    inputs = {"single": torch.randn(2, 5, 16), "pair": torch.randn(2, 5, 5, 8)}
    aatype = torch.randint(20, (2, 5))
    out = fresh(inputs, aatype, torch.ones(2, 5))
    torch.testing.assert_close(out, trained(inputs, aatype))
    assert out["positions"].shape == (2, 2, 5, 14, 3) and out["frames"].shape == (2, 2, 5, 7)
    assert out["states"].shape == (2, 2, 5, 16)


def test_a_network_assembled_from_the_parts_with_upstreams_options(caplog):
    parts = micro_config().model
    old = {"blocks_per_ckpt": 1, "clear_cache_between_blocks": False, "inf": 1e9, "eps": 1e-10}
    evoformer = EvoformerStack(**parts.evoformer_stack, **old)
    assert evoformer.policy.blocks_per_ckpt == 1 and "clear_cache_between_blocks" in caplog.text
    with pytest.raises(TypeError, match="no_block"):
        EvoformerStack(**parts.evoformer_stack, no_block=2)

    m, z = InputEmbedder(**parts.input_embedder)(
        torch.randn(5, 22), torch.arange(5), torch.randn(3, 5, 49)
    )
    _, update = RecyclingEmbedder(**parts.recycling_embedder, inf=1e8)(m[0], z, torch.randn(5, 3))
    extra = ExtraMSAEmbedder(**parts.extra_msa.extra_msa_embedder)(torch.randn(4, 5, 25))
    z = ExtraMSAStack(**parts.extra_msa.extra_msa_stack, ckpt=True)(
        extra, z + update, msa_mask=torch.ones(4, 5), pair_mask=torch.ones(5, 5), chunk_size=2
    )
    m, z, s = evoformer(m, z, msa_mask=torch.ones(3, 5), pair_mask=torch.ones(5, 5))
    heads = AuxiliaryHeads(parts.heads)({"msa": m, "pair": z, "single": s, "sm": {"single": s}})
    assert heads["plddt"].tolist() == pytest.approx([50] * 5)
    assert PerResidueLDDTCaPredictor(50, 16, 8)(s).shape == (5, 50)


def test_the_evoformer_leaves_its_inputs_alone():
    stack = randomize_(EvoformerStack(**micro_config().model.evoformer_stack))
    m, z = torch.ones(3, 5, 16), torch.ones(5, 5, 8)
    with torch.no_grad():
        stack(m, z)
    assert (m == 1).all() and (z == 1).all()


@pytest.mark.parametrize(
    ("init", "std"),
    [("default", 0.05), ("relu", 0.05 * 2**0.5), ("normal", 0.05), ("glorot", (2 / 1000) ** 0.5)],
)
def test_initialisation_has_the_supplements_spread(init, std):
    layer = Linear(400, 600, init=init)
    assert layer.weight.std().item() == pytest.approx(std, rel=0.01) and not layer.bias.any()
    if init in ("default", "relu"):
        assert layer.weight.abs().max() <= 2.28 * std


def test_gates_start_open_and_final_layers_at_zero():
    gate, final = Linear(4, 4, init="gating"), Linear(4, 4, init="final")
    assert not gate.weight.any() and (gate.bias == 1).all()
    assert not final.weight.any() and not final.bias.any()
    assert (LayerNorm(4).weight == 1).all()
