"""The confidence scores carry gradients, and training does not pay for that."""

import pytest
import torch

from openfold.model.heads import AuxiliaryHeads
from tests.support import micro_config, randomize_

RESIDUES = 12
SCORES = ["ptm_score", "iptm_score", "weighted_ptm_score", "predicted_aligned_error"]


@pytest.fixture
def heads():
    return randomize_(AuxiliaryHeads(micro_config(multimer=True).model.heads))


@pytest.fixture
def trunk():
    generator = torch.Generator().manual_seed(0)
    single = torch.randn(1, RESIDUES, 16, generator=generator)
    return {
        "pair": torch.randn(1, RESIDUES, RESIDUES, 8, generator=generator).requires_grad_(),
        "msa": single[:, None],
        "single": single,
        "sm": {"single": single},
        "asym_id": torch.arange(RESIDUES)[None] // 6,
    }


@pytest.mark.parametrize("name", SCORES)
def test_a_score_has_the_gradient_that_differences_give(heads, trunk, name):
    def score(pair):
        return heads(trunk | {"pair": pair})[name].mean()

    (gradient,) = torch.autograd.grad(score(trunk["pair"]), trunk["pair"])
    step = 0.01 * gradient / gradient.norm()
    slope = (score(trunk["pair"] + step) - score(trunk["pair"] - step)) / 0.02
    assert slope.item() == pytest.approx(gradient.norm().item(), rel=0.02)


def test_backward_keeps_no_table_of_bins_beyond_the_outputs(heads, trunk):
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x), lambda x: x):
        out = heads(trunk)
    tables = {x.data_ptr() for x in kept if x.numel() >= out["tm_logits"].numel()}
    assert tables == {out["aligned_confidence_probs"].data_ptr()}
