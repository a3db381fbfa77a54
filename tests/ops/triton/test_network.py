"""The whole network on the triton back end: on a GPU if there is one, else in the interpreter."""

import pytest
import torch

from openfold.features import pad_and_stack, select_pass
from openfold.losses.total import AlphaFoldLoss
from openfold.memory.synthetic import Shape, synthetic_batch
from openfold.model.model import AlphaFold
from tests.support import micro_config, randomize_, require_module

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def losses_and_gradient(backend, batches, keep=False):
    settings = {
        "globals.backend": backend,
        "globals.dropout": False,
        "globals.keep_intermediates": keep,
    }
    config = micro_config(
        train=False, overrides=settings | {"model.evoformer_stack.no_heads_pair": 1}
    )
    model = randomize_(AlphaFold(config)).to(DEVICE)
    criterion = AlphaFoldLoss(config.loss)
    losses = torch.cat(
        [criterion.per_sample(model(b), select_pass(b, -1))["loss"] for b in batches]
    )
    losses.sum().backward()
    return losses.detach(), {name: p.grad for name, p in model.named_parameters()}


@pytest.mark.slow
@pytest.mark.parametrize("keep", [False, True])
def test_a_padded_batch_equals_its_samples_alone_on_the_reference(keep):
    require_module("triton")
    torch.manual_seed(0)
    shapes = [Shape(5, 2, 3, 1, passes=1), Shape(3, 3, 2, 1, passes=1)]
    alone = [synthetic_batch(micro_config(), s, labels=True, device=DEVICE) for s in shapes]
    together = pad_and_stack([{name: x[0] for name, x in batch.items()} for batch in alone])

    losses, gradients = losses_and_gradient("triton", [together], keep)
    expected_losses, expected = losses_and_gradient("reference", alone)

    torch.testing.assert_close(losses, expected_losses, rtol=1e-4, atol=0)
    largest = max(gradient.abs().max() for gradient in expected.values())
    for name, gradient in expected.items():
        allowed = 1e-3 * gradient.abs().max() + 1e-6 * largest
        assert (gradients[name] - gradient).abs().max() <= allowed, name
