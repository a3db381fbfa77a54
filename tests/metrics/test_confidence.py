import pytest
import torch
from torch.testing import assert_close

from openfold.metrics.confidence import compute_plddt, compute_predicted_aligned_error, compute_tm


def sure_of(bins, count=64):
    return 100 * torch.eye(count, dtype=torch.bfloat16)[bins]


def test_certain_logits_give_the_bins_centres():
    assert_close(compute_plddt(sure_of([0, 49], 50)), torch.tensor([1.0, 99.0]))
    errors = compute_predicted_aligned_error(sure_of(torch.tensor([[0, 9], [63, 0]])))
    assert_close(errors["predicted_aligned_error"], torch.tensor([[0.25, 4.75], [31.75, 0.25]]))
    assert errors["max_predicted_aligned_error"] == 31.75


def test_ptm_and_iptm_of_two_good_chains_that_are_badly_docked():
    asym_id = torch.arange(42) // 21
    logits = sure_of(20 * (asym_id[:, None] != asym_id))
    near, far = (1 / (1 + (error / (1.24 * 3 - 1.8)) ** 2) for error in (0.25, 10.25))
    assert compute_tm(logits) == pytest.approx((near + far) / 2, rel=1e-5)
    assert compute_tm(logits, asym_id=asym_id, interface=True) == pytest.approx(far, rel=1e-5)
    assert compute_tm(logits, asym_id=0 * asym_id, interface=True) == 0


@pytest.mark.parametrize("interface", [False, True])
def test_each_sample_of_a_padded_batch_has_its_own_score(interface):
    logits = 3 * torch.randn(2, 40, 40, 64, generator=torch.Generator().manual_seed(0))
    asym_id, lengths = (torch.arange(40) % 2).expand(2, 40), torch.tensor([25, 40])
    together = compute_tm(logits, torch.arange(40) < lengths[:, None], asym_id, interface)
    for i, n in enumerate(lengths):
        assert_close(together[i], compute_tm(logits[i, :n, :n], None, asym_id[i, :n], interface))
