"""16-bit inputs that break the naive formulas."""

import pytest
import torch
from torch.testing import assert_close

from openfold.config import model_config
from openfold.geometry.vectors import squared_distances
from openfold.losses import heads
from openfold.metrics.deviation import drmsd

CONFIG = model_config("finetuning").loss
POINTS = torch.tensor([[0.0, 0, 0], [300, 0, 0], [0, 10, 0]])
HALF = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


@HALF
def test_squared_distances_at_300_angstroms(dtype):
    points = POINTS.to(dtype)
    naive = (points[0] - points[1]).square().sum()
    assert naive.isinf() if dtype == torch.float16 else naive.item() != 90_000
    assert squared_distances(points, points)[0].tolist() == [0, 90_000, 100]
    assert_close(drmsd(points, 2 * points), drmsd(POINTS, 2 * POINTS))


@HALF
def test_distogram(dtype):
    # The sum over 48 x 48 pairs is beyond fp16, though their mean is not.
    points, logits = POINTS.repeat(16, 1).to(dtype), torch.zeros(48, 48, 64, dtype=dtype)
    logits[..., 1] = 200
    assert logits.half().softmax(-1).log()[..., 0].isinf().all()
    assert logits.half().log_softmax(-1)[..., 0].sum().isinf()
    batch = {"pseudo_beta": points, "pseudo_beta_mask": torch.ones(48, dtype=dtype)}
    loss = heads.distogram_loss({"distogram_logits": logits}, batch, CONFIG.distogram, 1e-8)
    assert_close(loss, torch.tensor(200.0))

    # A head that is sure of the right bins, the last one for 300 Å, has nothing to learn.
    bins = torch.tensor([[0, 63, 25], [63, 0, 63], [25, 63, 0]]).repeat(16, 16)
    sure = {"distogram_logits": 200 * torch.eye(64, dtype=dtype)[bins]}
    assert heads.distogram_loss(sure, batch, CONFIG.distogram, 1e-8) == 0


@HALF
def test_sigmoid_cross_entropy(dtype):
    logits = torch.tensor([[30.0], [-30.0]], dtype=dtype).repeat(1, 37).requires_grad_()
    assert (1 - logits.sigmoid()).log()[0].isinf().all()
    batch = {
        "all_atom_mask": (logits < 0).to(dtype),
        "atom37_atom_exists": torch.ones(2, 37, dtype=dtype),
        "resolution": torch.tensor(2.0),
    }
    out = {"experimentally_resolved_logits": logits}
    loss = heads.experimentally_resolved_loss(out, batch, CONFIG.experimentally_resolved, 1e-8)
    assert_close(loss, torch.tensor(30.0))
    assert_close(torch.autograd.grad(loss, logits)[0], logits.sign() / 74)
